"""Dividing an index into a train and a val, with each group of images on one side.

Each file has a random number, and is in val if that is below `val_fraction`. A group follows its
leader: the file whose path within the dataset comes first.
"""

from __future__ import annotations

from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from yolo_data.errors import DataError
from yolo_data.index.arrays import AnyIndex, IndexArrays, take_images
from yolo_data.index.copies.identical import first_copies, sorted_by_relative_path
from yolo_data.index.groups import connected_components, pairs_sharing, related_pairs
from yolo_data.index.notes import OF_A_SPLIT, Kind, Note
from yolo_data.index.parts import Part
from yolo_data.index.random_numbers import SPLIT_STREAM, random_by_path, with_stream_used
from yolo_data.index.selecting import one_row_per_file, with_part_fields
from yolo_data.support.arguments import Range, checked_number, whole_number
from yolo_data.support.fingerprint import fingerprint_of
from yolo_data.support.wording import counted, listed, quoted

_UNDECIDED, _TRAIN, _VAL = -1, 0, 1
_MOST_REPAIRS = 2000
_MOST_CANDIDATES = 32
_RANDOM_MOVE_SHARE = 0.2


def split_into_train_and_val(
    index: AnyIndex, val_fraction: Any, seed: Any, groups: Any, stratify: Any
) -> tuple[AnyIndex, AnyIndex]:
    """Return the two sides that `Index.split` describes."""
    checked_number("val_fraction", val_fraction, Range(lambda x: 0 < x < 1, "above 0 and below 1"))
    if not isinstance(stratify, (bool, np.bool_)):
        raise DataError(f"stratify must be True or False, not {quoted(stratify)}.")
    seed = whole_number("seed", seed, 0)
    pairs = related_pairs(index, groups)
    files, file_of = one_row_per_file(index)
    numbers, copies = random_by_path(files, seed, SPLIT_STREAM), first_copies(files)
    leaders = _leaders(files, copies, pairs)
    is_val = _random_sides(numbers, leaders, copies, val_fraction)[file_of]
    if stratify:
        distinct, ranks = np.unique(leaders, return_inverse=True)
        # Groups are numbered in the order of their leaders' random numbers.
        group_of = np.argsort(numbers[distinct], kind="stable").argsort()[ranks][file_of]
        is_val_group = _stratified_sides(index, group_of, val_fraction, seed)
        if is_val_group.any():  # Val has no group if no class lies in two groups.
            is_val = is_val_group[group_of]
    if is_val.all() or not is_val.any():
        images = counted(len(files), "image")
        if (leaders == leaders[0]).all() and (leaders != copies).any():
            raise DataError(
                f"All {images} of {files.origin} form one group, as the frames of one video do, so "
                "any val would show what train shows. Add other images, or give split() a key for "
                "each image in groups, such as its minute of the video. To split them all the "
                'same, pass groups="files" or set dataset.val_groups to "files".'
            )
        raise DataError(
            f"With val_fraction {val_fraction:g} and seed {seed}, none of the {images} falls in "
            f"{'train' if is_val.any() else 'val'}. Change either one."
        )

    # Whether the groups, or stratifying, gave other sides than identical files alone would have.
    is_regrouped = not np.array_equal(is_val, numbers[copies][file_of] < val_fraction)
    choice = f"val_fraction {val_fraction:g}, seed {seed}"
    index = with_stream_used(index, seed, SPLIT_STREAM)
    # What the dataset's earlier train and val shared has no bearing on these two.
    notes = [note for note in index.notes if note.kind not in (Kind.SHARED_IMAGES, *OF_A_SPLIT)]
    if is_regrouped:
        choice += f", grouped {fingerprint_of(is_val.astype(np.uint8))[:8]}"
        if isinstance(groups, str) and not stratify:
            index = with_part_fields(index, regrouped_by=groups)

    sides, has_boxes = [], _classes_with_boxes(index)
    for role, is_kept, share in ("train", ~is_val, 1 - val_fraction), ("val", is_val, val_fraction):
        side = take_images(index, np.flatnonzero(is_kept), f"{role} side of {choice}")
        side_notes = list(notes)
        if lacking := np.flatnonzero(has_boxes & ~_classes_with_boxes(side)).tolist():
            detail = f"{role} has no {listed([index.names[number] for number in lacking], 20)}"
            side_notes.append(Note(Kind.LACKING_CLASS, side.origin, detail=detail))
        if is_regrouped and len(side) < share * len(index) / 2:
            detail = f"{role} has {len(side)} of {len(index)}"
            side_notes.append(Note(Kind.UNEVEN_SPLIT, side.origin, detail=detail))
        sides.append(replace(with_part_fields(side, role=role), notes=tuple(side_notes), copies=()))
    return sides[0], sides[1]


def is_side_of_split(part: Part) -> bool:
    """Tell whether `split_into_train_and_val` has given a part its role."""
    return any(stream == SPLIT_STREAM for _, stream in part.used_streams)


def _leaders(files: IndexArrays, copies: np.ndarray, pairs: np.ndarray) -> np.ndarray:
    """Return the position of each file's leader.

    `copies` come from `first_copies`, and `pairs` from `related_pairs`.
    """
    if not len(pairs):
        return copies
    parents = files.tiling.parents if files.tiling else np.arange(len(files))
    pairs = np.concatenate([pairs, parents[pairs_sharing(copies)]])
    group_of = connected_components(len(files.whole), pairs)[parents]
    members = sorted_by_relative_path(files, np.flatnonzero(np.bincount(group_of)[group_of] > 1))
    _, firsts, ranks = np.unique(group_of[members], return_index=True, return_inverse=True)
    leaders = np.arange(len(files))
    leaders[members] = members[firsts[ranks]]
    return leaders


def _random_sides(
    numbers: np.ndarray, leaders: np.ndarray, copies: np.ndarray, val_fraction: float
) -> np.ndarray:
    """Return whether each file is in val. A group goes where its leader would have gone alone.

    With a few large groups, chance could make the split useless, so those may be moved.
    """
    is_val = numbers < val_fraction
    movable = np.unique(leaders[leaders != copies])  # They hold more than identical files.
    if len(movable):
        sizes = np.bincount(leaders)[movable]
        is_val[movable[sizes > len(leaders) / 2]] = val_fraction > 0.5
        smaller = movable[sizes <= len(leaders) / 2]
        if len(smaller) and not is_val[leaders].any():
            is_val[smaller[numbers[smaller].argmin()]] = True
        elif len(smaller) and is_val[leaders].all():
            is_val[smaller[numbers[smaller].argmax()]] = False
    return is_val[leaders]


def _classes_with_boxes(index: IndexArrays) -> np.ndarray:
    """Return a boolean for each class."""
    return np.bincount(index.box_rows[:, 0].astype(np.int64), minlength=len(index.names)) > 0


# Stratifying


class _ClassCounts(NamedTuple):
    """How many images of each group show each class. Sorted by class and then by group."""

    classes: np.ndarray
    groups: np.ndarray
    image_counts: np.ndarray
    offsets: np.ndarray  # (classes + 1,) where each class's entries begin

    def of_class(self, class_id: int) -> slice:
        return slice(self.offsets[class_id], self.offsets[class_id + 1])


def _stratified_sides(
    index: IndexArrays, group_of: np.ndarray, share: float, seed: int
) -> np.ndarray:
    """Return whether each group is in val. Groups are numbered from 0 in a random order.

    Each class gets its share of both sides. Classes take their turn from the rarest to the
    commonest, since the rarest has the fewest choices.
    """
    table = _count_classes(index, group_of)
    sides = np.full(group_of.max() + 1, _UNDECIDED)
    group_counts = np.diff(table.offsets)
    for class_id in np.argsort(group_counts, kind="stable"):
        if group_counts[class_id]:
            entries = table.of_class(class_id)
            _assign_sides(sides, table.groups[entries], table.image_counts[entries], share)
    _repair(sides, table, seed)
    return sides == _VAL


def _count_classes(index: IndexArrays, group_of: np.ndarray) -> _ClassCounts:
    """Count each group's images by class. Images without boxes count as one more class."""
    background, group_count = len(index.names), group_of.max() + 1
    empty_images = np.flatnonzero(np.diff(index.box_offsets) == 0)
    # A pair of numbers is coded as one, so that repeats can be found by sorting.
    box_codes = index.box_rows[:, 0].astype(np.int64) * len(index) + index.box_images()
    codes = np.sort(np.append(box_codes, background * len(index) + empty_images))
    classes, images = np.divmod(codes[np.append(True, codes[1:] != codes[:-1])], len(index))
    codes, image_counts = np.unique(classes * group_count + group_of[images], return_counts=True)
    classes, groups = np.divmod(codes, group_count)
    offsets = classes.searchsorted(np.arange(background + 2))
    return _ClassCounts(classes, groups, image_counts, offsets)


def _assign_sides(sides: np.ndarray, groups: np.ndarray, sizes: np.ndarray, share: float) -> None:
    """Give a side to each of one class's groups that has none yet."""
    is_undecided = sides[groups] == _UNDECIDED
    wanted = share * sizes.sum() - sizes[sides[groups] == _VAL].sum()
    undecided, undecided_sizes = groups[is_undecided], sizes[is_undecided]
    is_val = np.zeros(len(undecided), bool)
    # Take groups in their order while they fit. After one that is too large, smaller ones may.
    while len(fitting := np.flatnonzero(~is_val & (undecided_sizes <= wanted))):
        chosen = fitting[undecided_sizes[fitting].cumsum() <= wanted]
        is_val[chosen] = True
        wanted -= undecided_sizes[chosen].sum()
    sides[undecided] = np.where(is_val, _VAL, _TRAIN)
    if not is_val.all():
        smallest = np.flatnonzero(~is_val)[undecided_sizes[~is_val].argmin()]
        # Take one more if that comes nearer to the share, or if val would lack the class.
        is_nearer = undecided_sizes[smallest] < 2 * wanted
        train_count = np.sum(sides[groups] == _TRAIN)
        if train_count > 1 and (is_nearer or train_count == len(groups)):
            sides[undecided[smallest]] = _VAL


def _repair(sides: np.ndarray, table: _ClassCounts, seed: int) -> None:
    """Move groups until no class lacks a side, where rarer classes have taken all its groups.

    One move may take another class off a side, and some datasets have no solution. So this is a
    random walk of limited length, as in WalkSAT, and it ends at the best split that it has seen.
    """
    totals = np.diff(table.offsets)
    in_val = np.bincount(table.classes[sides[table.groups] == _VAL], minlength=len(totals))
    is_required = totals > 1
    is_required[-1] = False  # The images without boxes

    def lacks_a_side(classes: np.ndarray | slice, change: int = 0) -> np.ndarray:
        counts = in_val[classes] + change
        return is_required[classes] & ((counts == 0) | (counts == totals[classes]))

    lacking = np.flatnonzero(lacks_a_side(slice(None)))
    if not len(lacking):
        return
    order = np.argsort(table.groups, kind="stable")
    starts = table.groups[order].searchsorted(np.arange(len(sides) + 1))

    def classes_of(group: int) -> np.ndarray:
        return table.classes[order[starts[group] : starts[group + 1]]]

    rng = np.random.RandomState(seed % 2**32)  # Unlike Generator's, its numbers never change.
    fewest, moves_since_best = len(lacking), []
    for _ in range(_MOST_REPAIRS + len(lacking)):
        candidates = table.groups[table.of_class(rng.choice(lacking))][:_MOST_CANDIDATES]
        change = 1 if sides[candidates[0]] == _TRAIN else -1
        classes_harmed = [lacks_a_side(classes_of(group), change).sum() for group in candidates]
        is_random = min(classes_harmed) > 0 and rng.random_sample() < _RANDOM_MOVE_SHARE
        group = rng.choice(candidates) if is_random else candidates[np.argmin(classes_harmed)]
        sides[group] += change
        in_val[classes_of(group)] += change
        moves_since_best.append(group)
        lacking = np.flatnonzero(lacks_a_side(slice(None)))
        if len(lacking) < fewest:
            fewest, moves_since_best = len(lacking), []
        if not len(lacking):
            break
    for group in moves_since_best:
        sides[group] = _TRAIN if sides[group] == _VAL else _VAL
