"""From what the user named to the sources of its splits."""

from __future__ import annotations

import os
from contextlib import contextmanager
from pathlib import Path
from typing import Any, Iterator, Mapping, Sequence, Union

from yolo_data.config import DatasetSettings
from yolo_data.errors import DataError, ignoring_bad_input
from yolo_data.index import Index
from yolo_data.index.parts import SPLITS, split_of
from yolo_data.reading.discovery.braces import first_named, is_pattern
from yolo_data.reading.discovery.folders import names_in
from yolo_data.reading.formats.given_keys import find_source, named_folder
from yolo_data.reading.formats.signatures import MANIFEST_SUFFIXES
from yolo_data.reading.inventory import DatasetSplits
from yolo_data.reading.source import Source
from yolo_data.storage.archives import checking_once, is_archive, unpacked
from yolo_data.storage.cache_folder import cache_folder
from yolo_data.storage.drive import refuse_special_file
from yolo_data.storage.files import ambient, is_folder, watching
from yolo_data.storage.paths import dataset_path, is_url
from yolo_data.storage.textfiles import StrPath
from yolo_data.support.remembering import remembering
from yolo_data.support.wording import quoted

Data = Union[StrPath, Index, Sequence[StrPath]]  # Several datasets are mixed.


def paths_in(data: Any) -> list[str]:
    paths = data if isinstance(data, (list, tuple)) else [data]
    if not paths or not all(isinstance(p, (str, os.PathLike)) and os.fspath(p) for p in paths):
        raise DataError(
            "data must be the path of a dataset, a list of such paths, or an Index, "
            f"not {quoted(data)}. Several indexes are joined with mix(), and from_records() makes "
            "one from your own source."
        )
    return [os.path.expanduser(path) for path in paths]


@contextmanager
def discovering(dataset: DatasetSettings) -> Iterator[None]:
    """The splits of a dataset share most of their listing and parsing, so that is remembered."""
    with checking_once(), remembering(), watching(dataset.storage_timeout):
        yield


def place_of(path: str, split: str, dataset: DatasetSettings) -> str:
    """Return a dataset's absolute path or URL, after unpacking the archive if `path` is one."""
    if is_pattern(path):
        ambient().reach(first_named(path))
        return dataset_path(path)
    refuse_special_file(dataset_path(path) if path.startswith("file://") else path)
    if is_archive(path, cache := cache_folder_of(split, dataset)):
        return innermost(unpacked(path, cache, dataset.trust_cache))
    return ambient().reach(path)


def dataset_splits(place: str, dataset: DatasetSettings) -> DatasetSplits:
    """Find every split that can be found."""
    sources = {}
    for name in SPLITS:
        with ignoring_bad_input():
            sources[name] = find_source(place, name, dataset)
    folder = named_folder(place, dataset) if is_folder(place) else None
    return DatasetSplits(sources, folder, place.lower().endswith(MANIFEST_SUFFIXES))


def found_sources(path: str, split: str, dataset: DatasetSettings) -> Mapping[str, Source]:
    """Do the same, but say why `split` cannot be found if none can."""
    with discovering(dataset):
        place = place_of(path, split, dataset)
        return dataset_splits(place, dataset).sources or {split: find_source(place, split, dataset)}


def roots_of(paths: Sequence[str], split: str, dataset: DatasetSettings) -> list[str]:
    """Return some datasets' local paths and folders, which nothing may be written into."""
    sources = (found_sources(path, split, dataset).values() for path in paths_in(paths))
    roots = [*paths, *(source.root for own in sources for source in own)]
    return [root for root in roots if not is_url(root)]


def cache_folder_of(split: str, dataset: DatasetSettings) -> Path:
    return cache_folder(dataset.split(split_of(split) == "train").cache_path)


def innermost(folder: str) -> str:
    """Step into the folders of an archive that only wrap its dataset."""
    names = names_in(folder)
    inner = os.path.join(folder, *names[:1])
    is_wrapper = len(names) == 1 and is_folder(inner) and not os.path.islink(inner)
    if is_wrapper and not split_of(names[0]) and names[0].lower() != "images":
        return innermost(inner)
    return folder
