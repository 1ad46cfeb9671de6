"""Finding the root of a dataset: the folder that holds all its splits."""

from __future__ import annotations

import os

from yolo_data.index.parts import split_of
from yolo_data.reading.discovery.names import IMAGE_FOLDER_NAMES
from yolo_data.reading.discovery.view import DatasetView
from yolo_data.storage.paths import split_path

_FILES_OF_A_ROOT = ("data.yaml", "obj.data", "obj.names", "classes.txt")
_MOST_LEVELS = 3


def dataset_root(view: DatasetView, folder: str) -> str:
    """Climb out of folders such as `images/train`, but not out of a dataset called `training`."""
    parent, name = split_path(folder)
    if view.is_file(os.path.join(folder, "data.yaml")):
        return folder
    if name.lower() in (*IMAGE_FOLDER_NAMES, "annotations"):
        return dataset_root(view, parent)
    if split_of(name):
        has_siblings = len(list(filter(split_of, view.names_in(parent)))) > 1
        if has_siblings or os.path.basename(parent).lower() == "images":
            return dataset_root(view, parent)
    return folder


def root_above_images(view: DatasetView, image_folder: str) -> str:
    """Guess the root of images that a list names. They may lie a few levels below it."""
    folder = image_folder
    for _ in range(_MOST_LEVELS):
        parent, name = split_path(folder)
        root = dataset_root(view, folder)
        if name.lower() in IMAGE_FOLDER_NAMES or root != folder:
            return root
        if split_of(name) and view.is_folder(os.path.join(parent, "annotations")):
            return parent
        if any(view.is_file(os.path.join(folder, file)) for file in _FILES_OF_A_ROOT):
            return folder
        folder = parent
    return image_folder


def unwrapped_archive(view: DatasetView, folder: str) -> str:
    """Step into the folders of an unpacked archive that only wrap its dataset."""
    names = view.names_in(folder)
    if len(names) != 1 or split_of(names[0]) or names[0].lower() == "images":
        return folder
    inner = os.path.join(folder, names[0])
    is_wrapper = view.is_folder(inner) and not os.path.islink(inner)
    return unwrapped_archive(view, inner) if is_wrapper else folder


def images_subfolder(view: DatasetView, folder: str) -> str | None:
    paths = (os.path.join(folder, name) for name in ("images", "Images", "JPEGImages"))
    return next(filter(view.is_folder, paths), None)


def folder_of_images(view: DatasetView, folder: str) -> str:
    """Return the part of a folder to search for images.

    That is its `images`, if labels lie beside that. Masks and predictions are then left out.
    """
    if any(name.lower() in ("labels", "annotations") for name in view.names_in(folder)):
        return images_subfolder(view, folder) or folder
    return folder
