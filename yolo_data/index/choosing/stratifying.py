"""Dealing groups of images to train and val so that each class has its share of both.

Classes take their turn from the rarest to the commonest, since the rarest has the fewest choices.
"""

from __future__ import annotations

from typing import TYPE_CHECKING, NamedTuple

import numpy as np

if TYPE_CHECKING:
    from yolo_data.index.record import Index

_OPEN, _TRAIN, _VAL = -1, 0, 1
_MOST_REPAIRS = 2000
_MOST_CANDIDATES = 32
_RANDOM_MOVE_SHARE = 0.2


class _Holdings(NamedTuple):
    """An entry for each class that a group holds, sorted by class and then by group."""

    classes: np.ndarray
    groups: np.ndarray
    image_counts: np.ndarray
    offsets: np.ndarray  # (classes + 1,) where each class's entries begin

    def of_class(self, class_id: int) -> slice:
        return slice(self.offsets[class_id], self.offsets[class_id + 1])


def stratified(index: Index, group_of: np.ndarray, share: float, seed: int) -> np.ndarray:
    """Return whether each group is in val. Groups are numbered from 0 in a random order."""
    holdings = _holdings(index, group_of)
    sides = np.full(group_of.max() + 1, _OPEN)
    group_counts = np.diff(holdings.offsets)
    for class_id in np.argsort(group_counts, kind="stable")[np.sum(group_counts == 0) :]:
        entries = holdings.of_class(class_id)
        _deal(sides, holdings.groups[entries], holdings.image_counts[entries], share)
    _repair(sides, holdings, seed)
    return np.asarray(sides == _VAL)


def _holdings(index: Index, group_of: np.ndarray) -> _Holdings:
    """Images without boxes count as one more class."""
    background, group_count = len(index.names), group_of.max() + 1
    empty_images = np.flatnonzero(np.diff(index.box_offsets) == 0)
    box_codes = index.box_rows[:, 0].astype(np.int64) * len(index) + index.box_images()
    codes = np.sort(np.append(box_codes, background * len(index) + empty_images))
    classes, images = np.divmod(codes[np.append(True, codes[1:] != codes[:-1])], len(index))
    codes, image_counts = np.unique(classes * group_count + group_of[images], return_counts=True)
    classes, groups = np.divmod(codes, group_count)
    return _Holdings(classes, groups, image_counts, classes.searchsorted(np.arange(background + 2)))


def _deal(sides: np.ndarray, groups: np.ndarray, sizes: np.ndarray, share: float) -> None:
    """Give a side to each of one class's groups that has none yet."""
    is_open = sides[groups] == _OPEN
    wanted = share * sizes.sum() - sizes[sides[groups] == _VAL].sum()
    open_groups, open_sizes = groups[is_open], sizes[is_open]
    is_val = np.zeros(len(open_groups), bool)
    # Take groups in their order while they fit. After one that is too large, smaller ones may.
    while len(fitting := np.flatnonzero(~is_val & (open_sizes <= wanted))):
        chosen = fitting[open_sizes[fitting].cumsum() <= wanted]
        is_val[chosen] = True
        wanted -= open_sizes[chosen].sum()
    sides[open_groups] = np.where(is_val, _VAL, _TRAIN)
    if not is_val.all():
        smallest = np.flatnonzero(~is_val)[open_sizes[~is_val].argmin()]
        is_nearer = open_sizes[smallest] < 2 * wanted
        train_count = np.sum(sides[groups] == _TRAIN)
        if train_count > 1 and (is_nearer or train_count == len(groups)):
            sides[open_groups[smallest]] = _VAL


def _repair(sides: np.ndarray, holdings: _Holdings, seed: int) -> None:
    """Move groups until no class lacks a side, where rarer classes have taken all its groups.

    One move may take another class off a side, and some datasets have no solution. So this is a
    random walk of limited length, as in WalkSAT, and it ends at the best split that it has seen.
    """
    totals = np.diff(holdings.offsets)
    in_val = np.bincount(holdings.classes[sides[holdings.groups] == _VAL], minlength=len(totals))
    is_required = totals > 1
    is_required[-1] = False  # The images without boxes

    def lacks_a_side(classes: np.ndarray | slice, change: int = 0) -> np.ndarray:
        counts = in_val[classes] + change
        return np.asarray(is_required[classes] & ((counts == 0) | (counts == totals[classes])))

    lacking = np.flatnonzero(lacks_a_side(slice(None)))
    if not len(lacking):
        return
    order = np.argsort(holdings.groups, kind="stable")
    starts = holdings.groups[order].searchsorted(np.arange(len(sides) + 1))

    def classes_of(group: int) -> np.ndarray:
        return np.asarray(holdings.classes[order[starts[group] : starts[group + 1]]])

    rng = np.random.RandomState(seed % 2**32)  # Unlike Generator's, its numbers never change.
    fewest, moves_since_best = len(lacking), []
    for _ in range(_MOST_REPAIRS + len(lacking)):
        candidates = holdings.groups[holdings.of_class(rng.choice(lacking))][:_MOST_CANDIDATES]
        change = 1 if sides[candidates[0]] == _TRAIN else -1
        harms = [lacks_a_side(classes_of(group), change).sum() for group in candidates]
        is_random = min(harms) > 0 and rng.random_sample() < _RANDOM_MOVE_SHARE
        group = rng.choice(candidates) if is_random else candidates[np.argmin(harms)]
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
