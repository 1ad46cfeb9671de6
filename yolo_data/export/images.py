"""Putting a split's images into an export, as links or as copies."""

from __future__ import annotations

import os
from functools import lru_cache
from pathlib import Path

from yolo_data.export.contents import ExportedSplit
from yolo_data.index import Index
from yolo_data.index.image_bytes import ImageBytes
from yolo_data.reading.discovery.folders import is_under
from yolo_data.storage.archives import unpacked_folder_around
from yolo_data.storage.cache_folder import cache_folder, user_cache_folder
from yolo_data.storage.paths import is_url
from yolo_data.support.parallel import map_with_progress


def place_images(split: ExportedSplit, folder: Path, copy: bool) -> None:
    """Link only to a local file that will stay. One in a cache may be removed at any time."""
    images, caches = ImageBytes(split.index), _cache_folders(split.index)
    real_folder = lru_cache(maxsize=None)(os.path.realpath)

    def is_in_a_cache(path: str) -> bool:
        parent = os.path.dirname(path)
        parents = [real_folder(parent)]
        if os.path.islink(path):  # As in an export of an archive by release 0.3.0.
            parents.append(os.path.dirname(os.path.realpath(path)))
        return any(
            unpacked_folder_around(parent) or any(is_under(parent, cache) for cache in caches)
            for parent in parents
        )

    def place(image_id: int) -> None:
        source, target = split.index.path(image_id), folder / split.file_names[image_id]
        if copy or is_url(source) or images.container_of(image_id) or is_in_a_cache(source):
            try:
                content = images.read(image_id)
            except OSError as error:
                raise OSError(error.errno, error.strerror, source) from None
            target.write_bytes(content)
        else:
            os.stat(source)  # A link to a file that is gone would be made without complaint.
            os.symlink(source, target)

    split.make_folders(folder)
    for _ in map_with_progress(place, range(len(split.index)), "Exporting"):
        pass


def _cache_folders(index: Index) -> set[str]:
    """Other programs, such as Hugging Face's, keep their downloads in the user's cache folder."""
    folders = {cache_folder(), user_cache_folder()}
    for part in index.parts:
        if part.request:
            dataset = part.request.dataset
            folders.update(cache_folder(side.cache_path) for side in (dataset.train, dataset.test))
    return set(map(os.path.realpath, folders))
