"""Examining a dataset: the function `check`, and the rules that say what is an error."""

from __future__ import annotations

import difflib
from collections import defaultdict
from typing import Any, Iterable, Iterator, Mapping, Sequence

from yolo_data.check.coinciding import coinciding_boxes
from yolo_data.check.leaks import LEAK_KINDS, NEAR_COPIES, Leak, leaks_between
from yolo_data.check.report import Finding, Report, name_of
from yolo_data.check.statistics import SplitReport, box_statistics
from yolo_data.config import Config, Settings, loader_settings
from yolo_data.errors import DataError
from yolo_data.index import Index, describe_polygons_as_boxes, shared_images, with_joined_classes
from yolo_data.index.notes import OF_A_SPLIT, Kind, Loss, Note
from yolo_data.index.parts import SPLITS
from yolo_data.pixels.decoder import HostDecoder
from yolo_data.pixels.surveys import decode_each
from yolo_data.plan import Recipe
from yolo_data.plan.lost_objects import lost_objects
from yolo_data.plan.settling import settled
from yolo_data.reading import WHOLE, Data, read_splits
from yolo_data.reading.bands import with_pixel_notes
from yolo_data.reading.reader import read_split, with_needed_shapes
from yolo_data.reading.value_range import range_holding
from yolo_data.storage.files import Storage
from yolo_data.support.log import verbosity
from yolo_data.support.wording import counted, quoted

# The kinds of finding that are neither a kind of note nor a kind of leak.
MISSING_SPLIT = "missing_split"
REFUSED_CONFIG = "refused_config"
NO_BOXES = "no_boxes"
POLYGONS_AS_BOXES = "polygons_as_boxes"
MAX_BBOX = "max_bbox"
LOST_OBJECTS = "lost_objects"
FILTERED_BOXES = "filtered_boxes"
KINDS = {MISSING_SPLIT, REFUSED_CONFIG, NO_BOXES, POLYGONS_AS_BOXES, MAX_BBOX, LOST_OBJECTS}
KINDS |= {FILTERED_BOXES, *LEAK_KINDS, *map(name_of, Kind)}


def check(
    splits: Data | Mapping[str, Index],
    cfg: Config | None = None,
    *,
    deep: bool = False,
    strict: bool = False,
    ignore: str | Iterable[str] = (),
    verbose: bool = True,
) -> Report:
    """Examine a dataset as `yolo-data check` does, and return the report. It prints nothing.

    Args:
        splits: Indexes under the names `"train"`, `"val"` and `"test"`, whose classes are joined
            by name. Or one Index, or the path or URL of a dataset.
        cfg: As for Loader. The report says what it would do to the boxes.
        deep: Also decode every image in full.
        strict: Fail on any note.
        ignore: The kinds of finding that may pass, such as `"near_copies"`.
        verbose: Show progress bars.
    """
    ignored_kinds = _parse_kinds(ignore)
    settings = loader_settings(cfg).changed({"dataset.train_on_val": True})  # It trains nothing.
    if strict:
        settings = settings.changed({"dataset.strict": True})
    with verbosity(verbose):
        if not isinstance(splits, (Index, Mapping)):
            indexes, absences = read_splits(splits, settings.dataset)
            return _check_indexes(indexes, absences, splits, settings, deep, ignored_kinds)
        indexes = _as_loaded(splits, settings)
        data = next(iter(indexes.values()))  # Train, if there is one, decides settings for all.
        return _check_indexes(indexes, [], data, settings, deep, ignored_kinds)


def _parse_kinds(ignore: Any) -> frozenset[str]:
    """Read one kind or several. A misspelt one is refused, or it would silently ignore nothing."""
    if isinstance(ignore, str) or not isinstance(ignore, Iterable):
        ignore = [ignore]
    texts = [name_of(given) if isinstance(given, Kind) else str(given) for given in ignore]
    return frozenset(_parse_kind(word) for text in texts for word in text.split(","))


def _parse_kind(word: str) -> str:
    kind = word.strip().lower().replace("-", "_")
    if kind in KINDS:
        return kind
    if nearest := difflib.get_close_matches(kind, KINDS, n=1):
        hint = f"Did you mean {nearest[0]}?"
    else:
        hint = f"The kinds are {', '.join(sorted(KINDS))}."
    raise DataError(f"{quoted(word)} is not a kind of finding to ignore. {hint}")


def _as_loaded(splits: Index | Mapping[str, Index], settings: Settings) -> dict[str, Index]:
    """Apply the config to given indexes, as a Loader does."""
    dataset = settings.dataset
    if isinstance(splits, Index):
        indexes = read_splits(splits, dataset)[0]
    elif splits and all(name in SPLITS and isinstance(splits[name], Index) for name in splits):
        indexes = {
            name: read_split(splits[name], name, dataset, Storage())
            for name in SPLITS
            if name in splits
        }
    else:
        raise DataError(
            "splits must be a dataset's path, an Index, or a dict of indexes under 'train', 'val' "
            f"and 'test', not {quoted(splits)}."
        )
    shaped = [
        with_needed_shapes(index, dataset, name in ("train", WHOLE))
        for name, index in indexes.items()
    ]
    if len({index.names for index in shaped}) > 1:
        shaped = with_joined_classes(shaped)
    return dict(zip(indexes, shaped))


def _check_indexes(
    indexes: dict[str, Index],
    absences: Sequence[str],
    data: Data,
    settings: Settings,
    is_deep: bool,
    ignored_kinds: frozenset[str],
) -> Report:
    """Check the splits of `data`. `absences` say why any of train and val is missing."""
    findings = [Finding(MISSING_SPLIT, absence) for absence in absences]
    indexes = {name: with_pixel_notes(index, settings) for name, index in indexes.items()}
    if WHOLE in indexes:  # Train and test mode both read it, and it is checked once.
        indexes = {"train": indexes[WHOLE]}
        is_unsplit = indexes["train"].parts[0].role == "train" and not isinstance(data, Index)
        if len(indexes["train"].box_rows) and is_unsplit:
            message = (
                "The dataset has no splits, so it has no val. Set dataset.val_fraction to make one."
            )
            findings.append(Finding(MISSING_SPLIT, message))
    splits = []
    for name, notes in _notes_by_split(indexes).items():
        try:
            split_settings = settled(settings, indexes[name], data, name == "train")
        except DataError as refusal:  # A loader would stop here, and the check goes on.
            findings.append(Finding(REFUSED_CONFIG, f"{name}: {refusal}", is_error=True))
            split_settings = settings
        splits.append(_check_split(name, indexes[name], notes, split_settings, is_deep))
    for split in splits:
        for finding in _findings_in(split, settings.dataset.strict):
            findings.append(finding._replace(message=f"{split.name}: {finding.message}"))
    shared = {}
    for name, index in indexes.items():
        if name != "train" and "train" in indexes:
            shared[name] = shared_images(indexes["train"].whole, index.whole)
    findings += [_shared_images_finding(name, pairs) for name, pairs in shared.items() if pairs]
    # The search for near copies reads every image, so ignoring them also spares that.
    leaks = list(leaks_between(indexes, NEAR_COPIES not in ignored_kinds))
    findings += [_leak_finding(leak, settings.dataset.strict) for leak in leaks]
    return Report(splits, shared.get("val", []), leaks, findings, ignored_kinds, is_deep)


def _notes_by_split(indexes: dict[str, Index]) -> dict[str, list[Note]]:
    """Give a note on an image to the splits that hold it, and any other to the first that has it.

    The note on shared images is left out, since the report lists those separately.
    """
    seen: set[Note] = set()
    notes: dict[str, list[Note]] = {}
    for name, index in indexes.items():
        paths, notes[name] = set(index.paths()), []
        for note in index.notes:
            belongs_here = note.image in paths if note.image else note not in seen
            if belongs_here and note.kind is not Kind.SHARED_IMAGES:
                notes[name].append(note)
        seen.update(index.notes)
    return notes


def _check_split(
    name: str, index: Index, notes: list[Note], settings: Settings, is_deep: bool
) -> SplitReport:
    notes = notes + coinciding_boxes(index.whole)
    if is_deep:
        notes += _undecodable_images(index, settings)
    by_kind = defaultdict(list)
    for note in sorted(notes, key=lambda note: -note.kind.loss.value):
        by_kind[note.kind].append(note)
    recipe = Recipe.from_settings(settings, name == "train")
    samples = [part.value_samples for part in index.parts]
    return SplitReport(
        name,
        index,
        recipe,
        box_statistics(index, recipe),
        dict(by_kind),
        value_range=settings.dataset.value_range,
        suggested_range=range_holding(samples) if any(samples) else None,
    )


def _undecodable_images(index: Index, settings: Settings) -> list[Note]:
    """Decode every image, except those whose bands do not fit, which have a note already."""
    unfit = {note.path for note in index.notes if note.kind is Kind.BAND_COUNT}
    decoder = HostDecoder.for_mode(index, settings, is_training=False)
    failures = decode_each(decoder, "Decoding", lambda image: index.path(image) not in unfit)
    return [Note(Kind.UNDECODABLE_IMAGE, index.path(image), detail=why) for image, why in failures]


def _findings_in(split: SplitReport, is_strict: bool) -> Iterator[Finding]:
    statistics = split.statistics
    for kind, notes in split.notes.items():
        is_error = kind.loss is not Loss.NOTHING or (is_strict and kind not in OF_A_SPLIT)
        yield Finding(name_of(kind), f"{kind.happened(len(notes))}.", is_error)
    absent_count = int((statistics.class_counts == 0).sum())
    if not len(split.index.box_rows):
        yield Finding(NO_BOXES, "there are no boxes.", is_error=split.name == "train")
    elif absent_count:
        message = f"there is no box for {counted(absent_count, 'class')}."
        yield Finding(name_of(Kind.LACKING_CLASS), message)
    if remark := describe_polygons_as_boxes(split.index):
        yield Finding(POLYGONS_AS_BOXES, remark)
    if split.max_bbox_needed > split.recipe.max_bbox:
        share = (statistics.boxes_per_sample > split.recipe.max_bbox).mean()
        yield Finding(
            MAX_BBOX,
            f"{share:.2%} of samples lose boxes. Raise dataset.max_bbox_per_scale from "
            f"{split.recipe.max_bbox} to {split.max_bbox_needed}.",
        )
    for message in lost_objects(split.index, split.recipe):
        yield Finding(LOST_OBJECTS, message)
    if filtered := len(statistics.too_small) + len(statistics.too_thin):
        yield Finding(
            FILTERED_BOXES,
            f"the box filter always drops {counted(filtered, 'box')}, whatever the zoom. "
            "Raise model.image_size, set dataset.tile_size, or loosen min_box_side and "
            "max_box_aspect in dataset.train.",
        )


def _shared_images_finding(split: str, pairs: list[tuple[str, str]]) -> Finding:
    images = counted(len(pairs), "image")
    message = f"{split} shares {images} with train, which inflates its scores."
    if split != "val":  # The report lists those of val in full.
        message += f" The first is {pairs[0][1]}."
    return Finding(name_of(Kind.SHARED_IMAGES), message, is_error=True)


def _leak_finding(leak: Leak, is_strict: bool) -> Finding:
    # A model never learns from val, so a leak from there into test does far less harm.
    is_error = leak.first_split == "train" or is_strict
    return Finding(leak.kind, f"{leak.title}, which inflates its scores.", is_error)
