"""Opening a split for use: refusing what cannot be used, and warning of what would mislead."""

from __future__ import annotations

import os
from collections import Counter
from typing import Sequence

from yolo_data.config import Config, DatasetSettings, Settings, loader_settings
from yolo_data.errors import DataError, ignoring_bad_input, warn
from yolo_data.index import Index, is_side_of_split, shared_images
from yolo_data.index.notes import OF_A_SPLIT, Kind, Loss, Note
from yolo_data.index.parts import split_of
from yolo_data.reading.bands import check_pixels, with_notes_for
from yolo_data.reading.formats.containers.packs import is_pack
from yolo_data.reading.locating import Data
from yolo_data.reading.missing_shapes import with_missing_outlines_settled
from yolo_data.reading.reader import read_part, read_split, with_needed_shapes
from yolo_data.reading.roles import (
    refuse_unless_val,
    refuse_val_in_training,
    role_of_folder,
    says_val,
)
from yolo_data.storage.archives import checking_once
from yolo_data.storage.files import is_file
from yolo_data.storage.paths import is_url
from yolo_data.support.log import verbosity
from yolo_data.support.wording import counted, listed

_UNSUPPORTED = (Kind.MISSING_PACKAGE, Kind.COMPRESSED_SHARD)
_TILE_KEYS = ("tile_overlap", "tile_empty_share")


def open_index(
    data: Data, split: str = "train", cfg: Config | None = None, *, verbose: bool = True
) -> Index:
    """Read the split `"train"`, `"val"` or `"test"` of a dataset.

    `data` is the path or URL of a folder, a `data.yaml`, a list of images, an annotation file or an
    archive. A list of these is mixed. `cfg` is as for Loader, and its keys `dataset.classes`,
    `dataset.fraction`, `dataset.val_fraction` and `dataset.tile_size` apply. Bad input raises
    DataError. Without `verbose`, there are no progress bars.

    A dataset without splits has no `"val"`, unless `dataset.val_fraction` makes one.
    """
    index = open_split(data, split, loader_settings(cfg), verbose)
    if split_of(split) == "val":
        refuse_unless_val(index, was_given=isinstance(data, Index))
    return index


@checking_once()
def open_split(data: Data, split: str, settings: Settings, verbose: bool = True) -> Index:
    """Do the same, but read a dataset without splits whole as `"val"` too, as test mode does."""
    dataset = settings.dataset
    _refuse_idle_tile_keys(settings)
    with verbosity(verbose):
        index = read_split(data, split, dataset, inspect=refuse_if_unusable)
        index = with_needed_shapes(index, dataset, split_of(split) == "train")
        index = with_missing_outlines_settled(index, dataset)
    _refuse_without_shapes(index)
    index = with_notes_for(index, settings)
    if dataset.strict:
        refuse_any_note(index)
    return index


@checking_once()
def open_for_mode(data: Data, settings: Settings, is_training: bool) -> Index:
    """Read the split of train mode, which needs boxes, or that of test mode."""
    index = open_split(data, "train" if is_training else "val", settings)
    if is_training and not settings.dataset.train_on_val:
        refuse_val_in_training(index)
    if not settings.dataset.skip_unsupported:
        refuse_unsupported(index)
    if is_training and not len(index.box_rows):
        unused = [note for note in index.notes if note.kind is Kind.UNUSED_LABELS]
        advice = _commonest(unused) if unused else "Use mode 'test' for unlabelled images."
        if not all(part.has_classes_of(index.names) for part in index.parts):
            advice = f"The classes that were chosen are {listed(index.names)}."
        raise DataError(
            f"There are no boxes to train on in {index.origin}. Labels were looked for in "
            f"{', '.join(index.label_places[:4])}. {advice}"
        )
    check_pixels(index)
    if len(index.box_rows):
        warn_of_shared_images(index, data, settings, is_training)
    return index


def check_val_mode(index: Index, data: Data | None, mode: str) -> None:
    """Val mode reads what test mode reads, but only if that is validation data."""
    if mode == "val":
        refuse_unless_val(index, was_given=isinstance(data, Index))


def refuse_if_unusable(index: Index) -> None:
    if not len(index):
        lost = [note for note in index.notes if note.kind.loss is Loss.AN_IMAGE]
        raise DataError(f"There is no usable image in {index.origin}. {_commonest(lost)}")
    lost = [note for note in index.notes if note.kind.loss is Loss.A_BOX]
    if lost and not len(index.box_rows):
        raise DataError(f"There is no usable box in {index.origin}. {_commonest(lost)}")
    _refuse_without_shapes(index)


def _refuse_idle_tile_keys(settings: Settings) -> None:
    """Whoever sets them means to have tiles, unless they have switched those off."""
    dataset = settings.dataset
    if dataset.tile_size or "dataset.tile_size" in settings.given:
        return
    for key in _TILE_KEYS:
        if getattr(dataset, key) != getattr(DatasetSettings, key):
            raise DataError(
                f"The config sets dataset.{key}, which would have no effect, since images are not "
                "cut into tiles by default. Set dataset.tile_size too."
            )


def refuse_unsupported(index: Index) -> None:
    """These files are sound, so leaving them out would lose data through no flaw of the dataset."""
    notes = [note for note in index.notes if note.kind in _UNSUPPORTED]
    if notes:
        raise DataError(
            f"{_commonest(notes)} To go on without such files, set dataset.skip_unsupported."
        )


def _refuse_without_shapes(index: Index) -> None:
    for note in index.notes:
        if note.kind is Kind.NO_SHAPES:
            raise DataError(f"{note}. {note.remedy}")


def refuse_any_note(index: Index) -> None:
    notes = [note for note in index.notes if note.kind not in OF_A_SPLIT]
    if notes:
        note = notes[0]
        raise DataError(
            f"{note}. {note.remedy} dataset.strict refuses every note, and there are "
            f"{len(notes)}. yolo-data check lists them."
        )


def _commonest(notes: Sequence[Note]) -> str:
    kind, count = Counter(note.kind for note in notes).most_common(1)[0]
    first = next(note for note in notes if note.kind is kind)
    if count > 1:
        return f"{first}, and {count - 1} more like it. {kind.remedy}"
    return f"{first}. {kind.remedy}"


def warn_of_shared_images(index: Index, data: Data, settings: Settings, is_training: bool) -> None:
    """Every such warning starts with "Train and val", so that one filter can silence them."""
    notes = [note for note in (*index.notes, *index.copies) if note.kind is Kind.SHARED_IMAGES]
    if notes:  # The scan of loose files has found them.
        warn(f"Train and val share images: {notes[0].path} ({notes[0].detail}). {notes[0].remedy}")
        return
    shared = []
    with ignoring_bad_input():
        if other := _other_split(index, data, settings.dataset, is_training):
            train, val = (index, other) if is_training else (other, index)
            has_train = any(part.role == "train" for part in train.parts)
            if has_train and all(part.role == "val" for part in val.parts):
                shared = shared_images(train.whole, val.whole)
    if shared:
        warn(
            f"Train and val share {counted(len(shared), 'image')}, such as {shared[0][0]} and "
            f"{shared[0][1]}. {Kind.SHARED_IMAGES.remedy}"
        )


def _other_split(
    index: Index, data: Data, dataset: DatasetSettings, is_training: bool
) -> Index | None:
    """Read val for train, or train for val, where the scan could not compare the two."""
    split, part = "val" if is_training else "train", index.parts[0]
    if len(index.parts) > 1:  # One dataset's val may be in another's train.
        return None if isinstance(data, Index) else read_split(data, split, dataset)
    request = part.request
    if (
        request is None
        or is_side_of_split(part)
        or part.role != ("train" if is_training else "val")
    ):
        return None
    if part.containers:
        # To score a model, nobody should have to download a whole train split.
        if not is_training and is_url(part.root) and not is_pack(part.root):
            return None
        task = request.dataset.shapes_for(not is_training)
        return read_part(request._replace(split=split, task=task))
    is_val_file = says_val(os.path.basename(request.place)) and is_file(request.place)
    if is_val_file and role_of_folder(os.path.dirname(index.path(0)), part.root) == "train":
        return read_split(part.root, split, dataset)
    return None
