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
from yolo_data.reading.bands import check_pixels, with_pixel_notes
from yolo_data.reading.finding import Data, read_context
from yolo_data.reading.formats.arbiter import indexed_format
from yolo_data.reading.missing_shapes import with_missing_outlines_settled
from yolo_data.reading.reader import read_part, read_split, with_needed_shapes
from yolo_data.reading.roles import (
    refuse_unless_val,
    refuse_val_in_training,
    role_of_folder,
    says_val,
)
from yolo_data.storage.files import Storage, watching
from yolo_data.storage.paths import is_url
from yolo_data.support.log import verbosity
from yolo_data.support.wording import counted, listed

_UNSUPPORTED = (Kind.MISSING_PACKAGE, Kind.COMPRESSED_SHARD)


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
    check_val_mode(index, data, split_of(split))
    return index


def open_split(data: Data, split: str, settings: Settings, verbose: bool = True) -> Index:
    """Open a split as `open_index` does, but give a dataset without splits whole as `"val"` too."""
    with verbosity(verbose), watching(settings.dataset.storage_timeout) as storage:
        return _open(data, split, settings, storage)


def open_for_mode(data: Data, settings: Settings, is_training: bool) -> Index:
    """Open the split of a loader's train mode, which needs boxes, or that of its test mode."""
    dataset = settings.dataset
    with watching(dataset.storage_timeout) as storage:
        index = _open(data, "train" if is_training else "val", settings, storage)
        if is_training and not dataset.train_on_val:
            refuse_val_in_training(index)
        if not dataset.skip_unsupported:
            refuse_unsupported(index)
        if is_training:
            _refuse_training_without_boxes(index)
        check_pixels(index)
        if len(index.box_rows):
            _warn_of_shared_images(index, data, dataset, is_training, storage)
    return index


def check_val_mode(index: Index, data: Data | None, mode: str | None) -> None:
    """Val mode reads what test mode reads, but only if that is validation data."""
    if mode == "val":
        refuse_unless_val(index, was_given=isinstance(data, Index))


def _open(data: Data, split: str, settings: Settings, storage: Storage) -> Index:
    dataset = settings.dataset
    # A user who sets the size to 0 on purpose may keep the other keys on tiles.
    if not dataset.tile_size and "dataset.tile_size" not in settings.given:
        for key in ("tile_overlap", "tile_empty_share"):
            if getattr(dataset, key) != getattr(DatasetSettings, key):
                raise DataError(
                    f"The config sets dataset.{key}, which would have no effect, since images are "
                    "not cut into tiles by default. Set dataset.tile_size too."
                )
    index = read_split(data, split, dataset, storage, inspect=refuse_if_unusable)
    index = with_needed_shapes(index, dataset, split_of(split) == "train")
    index = with_missing_outlines_settled(index, dataset)
    _refuse_without_shapes(index)
    index = with_pixel_notes(index, settings)
    if dataset.strict:
        refuse_any_note(index)
    return index


# What cannot be used


def refuse_if_unusable(index: Index) -> None:
    """Refuse a dataset that has lost all of its images, boxes or shapes to its flaws."""
    if not len(index):
        lost = [note for note in index.notes if note.kind.loss is Loss.AN_IMAGE]
        raise DataError(f"There is no usable image in {index.origin}. {_describe_commonest(lost)}")
    lost = [note for note in index.notes if note.kind.loss is Loss.A_BOX]
    if lost and not len(index.box_rows):
        raise DataError(f"There is no usable box in {index.origin}. {_describe_commonest(lost)}")
    _refuse_without_shapes(index)


def refuse_unsupported(index: Index) -> None:
    """Refuse to leave out sound files that only need a package, or unpacking, to be read."""
    notes = [note for note in index.notes if note.kind in _UNSUPPORTED]
    if notes:
        problem = _describe_commonest(notes)
        raise DataError(f"{problem} To go on without such files, set dataset.skip_unsupported.")


def _refuse_without_shapes(index: Index) -> None:
    for note in index.notes:
        if note.kind is Kind.NO_SHAPES:
            raise DataError(f"{note}. {note.remedy}")


def _refuse_training_without_boxes(index: Index) -> None:
    if len(index.box_rows):
        return
    if not all(part.has_classes_of(index.names) for part in index.parts):
        advice = f"The classes that were chosen are {listed(index.names)}."
    elif unused := [note for note in index.notes if note.kind is Kind.UNUSED_LABELS]:
        advice = _describe_commonest(unused)
    else:
        advice = "Use mode 'test' for unlabelled images."
    raise DataError(
        f"There are no boxes to train on in {index.origin}. Labels were looked for in "
        f"{', '.join(index.label_paths[:4])}. {advice}"
    )


def refuse_any_note(index: Index) -> None:
    """Obey `dataset.strict`."""
    notes = [note for note in index.notes if note.kind not in OF_A_SPLIT]
    if notes:
        note = notes[0]
        raise DataError(
            f"{note}. {note.remedy} dataset.strict refuses every note, and there are "
            f"{len(notes)}. yolo-data check lists them."
        )


def _describe_commonest(notes: Sequence[Note]) -> str:
    """Describe the first note of the commonest kind, with its remedy."""
    kind, count = Counter(note.kind for note in notes).most_common(1)[0]
    first = next(note for note in notes if note.kind is kind)
    if count > 1:
        return f"{first}, and {count - 1} more like it. {kind.remedy}"
    return f"{first}. {kind.remedy}"


# What would mislead: images that are in both train and val


def _warn_of_shared_images(
    index: Index, data: Data, dataset: DatasetSettings, is_training: bool, storage: Storage
) -> None:
    """Every such warning starts with "Train and val", so that one filter can silence them."""
    notes = [note for note in (*index.notes, *index.copies) if note.kind is Kind.SHARED_IMAGES]
    if notes:  # The inventory of loose files has found them.
        warn(f"Train and val share images: {notes[0].path} ({notes[0].detail}). {notes[0].remedy}")
        return
    shared = []
    with ignoring_bad_input():
        if other := _read_other_split(index, data, dataset, is_training, storage):
            train, val = (index, other) if is_training else (other, index)
            has_train = any(part.role == "train" for part in train.parts)
            if has_train and all(part.role == "val" for part in val.parts):
                shared = shared_images(train.whole, val.whole)
    if shared:
        train_path, val_path = shared[0]
        warn(
            f"Train and val share {counted(len(shared), 'image')}, such as {train_path} and "
            f"{val_path}. {Kind.SHARED_IMAGES.remedy}"
        )


def _read_other_split(
    index: Index, data: Data, dataset: DatasetSettings, is_training: bool, storage: Storage
) -> Index | None:
    """Read val for train, or train for val, where the inventory could not compare the two."""
    role, other_split = ("train", "val") if is_training else ("val", "train")
    if len(index.parts) > 1:  # One dataset's val may be in another's train.
        return None if isinstance(data, Index) else read_split(data, other_split, dataset, storage)
    (part,) = index.parts
    request = part.request
    if request is None or is_side_of_split(part) or part.role != role:
        return None
    if part.containers:
        # To score a model, nobody should have to download a whole train split.
        if not is_training and is_url(part.root):
            with read_context(storage, dataset) as context:
                if not indexed_format(context, part.root):
                    return None
        task = request.dataset.shapes_for(not is_training)
        return read_part(request._replace(split=other_split, task=task), storage)
    is_val_file = says_val(os.path.basename(request.path)) and storage.is_file(request.path)
    if is_val_file and role_of_folder(os.path.dirname(index.path(0)), part.root) == "train":
        return read_split(part.root, other_split, dataset, storage)
    return None
