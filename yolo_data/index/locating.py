"""From what the user named to the sources of its splits."""

from __future__ import annotations

import contextlib
import os
from pathlib import Path
from typing import Any, Mapping, Sequence, Union

from yolo_data.config import DatasetSettings
from yolo_data.errors import DataError
from yolo_data.index.formats.given_keys import find_source, named_folder
from yolo_data.index.formats.signatures import MANIFEST_SUFFIXES
from yolo_data.index.inventory import DatasetSplits
from yolo_data.index.layout.folders import names_in
from yolo_data.index.layout.splits import SPLITS, split_of
from yolo_data.index.reader import Source
from yolo_data.index.record import Index
from yolo_data.storage.archives import is_archive, unpacked
from yolo_data.storage.cache_folder import cache_folder
from yolo_data.storage.textfiles import StrPath
from yolo_data.support.remembering import remembering
from yolo_data.support.wording import quoted

Data = Union[StrPath, Index, Sequence[StrPath]]  # Several datasets are mixed.


def paths_in(data: Any) -> list[str]:
    paths = data if isinstance(data, (list, tuple)) else [data]
    if not paths or not all(isinstance(p, (str, os.PathLike)) and os.fspath(p) for p in paths):
        raise DataError(
            "data must be the path of a dataset, a list of such paths, or an Index, "
            f"not {quoted(data)}. Several indexes are joined with mix()."
        )
    return [os.path.expanduser(path) for path in paths]


def locate(path: str, split: str, dataset: DatasetSettings) -> Source:
    """Find a split's files, after unpacking the archive if `path` is one."""
    if not isinstance(split, str) or not split:
        raise DataError(f"split must be a name such as 'train' or 'val', not {quoted(split)}.")
    with remembering():
        return find_source(local_path(path, split, dataset), split, dataset)


def dataset_splits(path: str, split: str, dataset: DatasetSettings) -> DatasetSplits:
    """Find every split that can be found of the dataset that `split` is read from."""
    local, sources = local_path(path, split, dataset), {}
    for name in SPLITS:
        with contextlib.suppress(DataError):
            sources[name] = find_source(local, name, dataset)
    folder = named_folder(local, dataset) if os.path.isdir(local) else None
    return DatasetSplits(sources, folder, local.lower().endswith(MANIFEST_SUFFIXES))


def found_sources(path: str, split: str, dataset: DatasetSettings) -> Mapping[str, Source]:
    """Do the same, but say why `split` cannot be found if none can."""
    with remembering():
        return dataset_splits(path, split, dataset).sources or {split: locate(path, split, dataset)}


def roots_of(paths: Sequence[str], split: str, dataset: DatasetSettings) -> list[str]:
    """Return some datasets' paths and folders, which nothing may be written into."""
    sources = (found_sources(path, split, dataset).values() for path in paths_in(paths))
    return [*paths, *(source.root for own in sources for source in own)]


def local_path(path: str, split: str, dataset: DatasetSettings) -> str:
    if is_archive(path):
        path = innermost(unpacked(path, cache_folder_of(split, dataset)))
    return os.path.abspath(path)


def cache_folder_of(split: str, dataset: DatasetSettings) -> Path:
    return cache_folder(dataset.split(split_of(split) == "train").cache_path)


def innermost(folder: str) -> str:
    """Step into the folders of an archive that only wrap its dataset."""
    names = names_in(folder)
    inner = os.path.join(folder, *names[:1])
    is_wrapper = len(names) == 1 and os.path.isdir(inner) and not os.path.islink(inner)
    if is_wrapper and not split_of(names[0]) and names[0].lower() != "images":
        return innermost(inner)
    return folder
