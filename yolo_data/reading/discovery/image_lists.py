"""The images of a split: those under some folders, or named by lists of paths or of ids.

An image set is one of Pascal VOC's lists of image ids, in `ImageSets/Main`.
"""

from __future__ import annotations

import os
from collections import Counter
from typing import Iterable, Iterator, Sequence

from yolo_data.errors import DataError
from yolo_data.index.notes import Kind, Note
from yolo_data.reading.discovery.names import IMAGE_SUFFIXES, is_image_name, split_word_in, stem_of
from yolo_data.reading.discovery.roots import dataset_root, folder_of_images
from yolo_data.reading.discovery.view import DatasetView, memoized
from yolo_data.reading.discovery.written_paths import located_images, normalised
from yolo_data.storage.drive import is_litter
from yolo_data.support import limits
from yolo_data.support.wording import listed

IMAGE_SET_FOLDERS = ("/ImageSets/Main", "/ImageSets")
_HEAD_BYTES = 8192


def images_at(view: DatasetView, paths: Sequence[str], root: str) -> tuple[list[str], list[Note]]:
    """Return the `distinct_images` of some folders, lists and images."""
    found = (image for path in paths for image in _images_at(view, path, root))
    return distinct_images(found, listed(paths))


def distinct_images(found: Iterable[str], origin: str) -> tuple[list[str], list[Note]]:
    """Return sorted absolute paths, each once, and a note for each that came again."""
    counts = Counter(found)
    if not counts:
        raise DataError(f"No images were found in {origin}. Looked for {' '.join(IMAGE_SUFFIXES)}")
    images = sorted(counts)
    return images, [Note(Kind.REPEATED_IMAGE, image) for image in images if counts[image] > 1]


def is_image_list(view: DatasetView, path: str) -> bool:
    return bool(_first_images(view, path))


def is_list_of_paths(view: DatasetView, path: str) -> bool:
    """Tell a list whose images have folders from one of ids, or of bare names."""
    return any("/" in normalised(entry) for entry in _first_images(view, path))


def first_listed_image(view: DatasetView, list_file: str, root: str) -> str | None:
    """Find one of the first images of a list, without reading all of it."""
    images = _located(view, _first_images(view, list_file), list_file, root)
    return next(filter(view.is_file, images), None)


def is_image_set(path: str) -> bool:
    return os.path.dirname(path).endswith(IMAGE_SET_FOLDERS)


def folder_of_image_set(path: str) -> str:
    """Return the folder whose images a list of ids names."""
    folder = os.path.dirname(path)
    return folder.rpartition("/ImageSets")[0] if is_image_set(path) else folder


def images_in_sets(view: DatasetView, image_sets: Sequence[str]) -> Iterator[str]:
    """Yield the images that lists of ids name. Those of several classes may all name one image."""
    earlier: set[str] = set()
    for path in image_sets:
        images = list(_images_in_set(view, path))
        yield from (image for image in images if image not in earlier)
        earlier.update(images)


@memoized
def _images_at(view: DatasetView, path: str, root: str) -> list[str]:
    if view.is_folder(path):
        return list(view.images_under(path))
    if is_image_name(path):
        return [path]
    images = _located(view, _entries(view.storage.read_text(path, limits.LIST_BYTES)), path, root)
    return [image for image in images if not is_litter(os.path.basename(image))]


@memoized
def _first_images(view: DatasetView, list_file: str) -> list[str]:
    entries = _entries(view.storage.head_of(list_file, _HEAD_BYTES))
    return [entry for entry in entries if is_image_name(entry) and "\0" not in entry]


def _entries(text: str) -> list[str]:
    """Return a list's entries, without the quotes and padding that a spreadsheet adds."""
    lines = text.replace("\r", "\n").split("\n")
    entries = (line.lstrip("\ufeff").strip().rstrip(",;").strip('"') for line in lines)
    return [entry for entry in entries if entry and (entry[0] != "#" or is_image_name(entry))]


def _located(view: DatasetView, entries: list[str], list_file: str, root: str) -> list[str]:
    folder, name = os.path.split(list_file)
    base_folders = list(dict.fromkeys([folder, root, dataset_root(view, folder)]))
    return located_images(view, entries, base_folders, root, split_word_in(name))


def _images_in_set(view: DatasetView, path: str) -> Iterator[str]:
    folder = folder_of_images(view, folder_of_image_set(path))
    by_id = _images_by_id(view, folder)
    for line in _entries(view.storage.read_text(path, limits.LIST_BYTES)):
        written = line.replace("\\", "/")
        # A line may add a suffix, a folder, or 1, 0 or -1 as in a list for one class.
        first = written.rsplit(None, 1)[0]
        spellings = (f"{written}.", written, f"{first}.", os.path.basename(first))
        matches = filter(None, (by_id.get(stem_of(spelling)) for spelling in spellings))
        yield next(matches, os.path.join(folder, f"{written}.jpg"))


@memoized
def _images_by_id(view: DatasetView, folder: str) -> dict[str, str]:
    return {stem_of(image[len(folder) + 1 :]): image for image in view.images_under(folder)}
