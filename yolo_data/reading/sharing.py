"""Warning of images that a dataset has in both its train and its val."""

from __future__ import annotations

import os

from yolo_data.config import DatasetSettings, Settings
from yolo_data.errors import ignoring_bad_input, warn
from yolo_data.index.choosing.splitting import is_side_of_split
from yolo_data.index.identical import shared_images
from yolo_data.index.notes import Kind
from yolo_data.index.record import Index
from yolo_data.reading.formats.containers.packs import is_pack
from yolo_data.reading.locating import Data
from yolo_data.reading.reading import read_part, read_split
from yolo_data.reading.roles import role_of_folder, says_val
from yolo_data.storage.files import is_file
from yolo_data.storage.paths import is_url
from yolo_data.support.wording import counted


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
