"""Which split some images belong to, and keeping training and validation data apart."""

from __future__ import annotations

import os
from pathlib import Path

from yolo_data.index import Index
from yolo_data.reading.discovery.names import is_under, split_in_path, split_word_in
from yolo_data.reading.discovery.splits import MissingSplitError
from yolo_data.reading.discovery.view import DatasetView
from yolo_data.reading.formats.base import Source
from yolo_data.support.wording import listed

_PROBES = 100


def role_of_whole(view: DatasetView, source: Source, index: Index, is_called_val: bool) -> str:
    """Return the split that a dataset without splits says it is. The default is train.

    A file's name comes first. Then come the folders of its images, the folders that it lies
    in, and the name of the archive that it came from.
    """
    path = source.paths[0]
    # A label file is named after its image, which may well be called `val_001.jpg`.
    is_image_label = len(index) == 1 and Path(index.path(0)).stem == Path(path).stem
    if view.is_file(path) and not is_image_label:
        roles = {split_word_in(os.path.basename(file)) for file in source.paths}
        if len(roles) == 1 and (role := roles.pop()):
            return role
    if path not in index.label_paths:  # An annotation file may take its images from anywhere.
        probes = range(0, len(index), len(index) // _PROBES + 1)
        folders = {os.path.dirname(index.path(image_id)) for image_id in probes}
        roles = {role_of_folder(folder, source.root) for folder in folders}
        if len(roles) == 1 and (role := roles.pop()):
            return role
    if role := role_of_folder(path, source.root):
        return role
    return "val" if is_called_val and not is_image_label else "train"


def says_val(name: str) -> bool:
    """Tell a name such as `Orchard-val`. Other splits' words are too common, as in `crash_test`."""
    return split_word_in(name) == "val"


def refuse_unless_val(index: Index, was_given: bool) -> None:
    """Refuse what test mode would read in place of a val that the dataset lacks.

    An Index that `was_given` by the user may hold anything but training data.
    """
    allowed = ("val", "test", "") if was_given else ("val",)
    others = [part.origin for part in index.parts if part.role not in allowed]
    if others:
        raise MissingSplitError(
            f"There is no 'val' split in {listed(others)}, and validating on the images that a "
            "model trains on would inflate its scores. Set dataset.val_fraction, for example to "
            "0.2, in the config of both training and validation. To go through all the images, "
            'use mode="test", or open_index() without a split.'
        )


def refuse_val_in_training(index: Index) -> None:
    origins = [part.origin for part in index.parts if part.role == "val"]
    if origins:
        raise MissingSplitError(
            f"Train mode would read validation data: {listed(origins)}. To divide it into a train "
            "and a val, set dataset.val_fraction or call index.split(). To train on all of it, set "
            'dataset.train_on_val. To go through it in order, use mode="val".'
        )


def role_of_folder(folder: str, root: str) -> str | None:
    """Return the split that a name says, from `folder` up to the dataset's folder, `root`."""
    above = os.path.dirname(root)
    if not is_under(folder, above):
        return None
    if role := split_in_path(folder, above, is_exact=True):
        return role
    return "val" if says_val(os.path.basename(root)) else None
