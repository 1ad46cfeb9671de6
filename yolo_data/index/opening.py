"""From what the user named to a checked Index, through the label cache."""

from __future__ import annotations

import os
from collections import Counter
from pathlib import Path

from yacs.config import CfgNode

from yolo_data.cache_folder import cache_folder
from yolo_data.config import loader_config
from yolo_data.errors import DataError
from yolo_data.index.cache import cache_file, listing_key, load_cached, save_cached
from yolo_data.index.layout import Source, find_source, list_files
from yolo_data.index.notes import DROPPED_ROW_KINDS, Kind, Note
from yolo_data.index.record import Index
from yolo_data.index.scan import scan
from yolo_data.index.splits import aliases_of
from yolo_data.textfiles import StrPath


def open_index(data: StrPath, split: str = "train", cfg: CfgNode | None = None) -> Index:
    """Read one split of a dataset, given as a folder, a `data.yaml` or a list of images.

    The Index has `len()`, `names`, `boxes(i)` and `path(i)`. Raises DataError for bad input.
    """
    settings = loader_config(cfg).dataset
    source = locate(data, split, settings)
    split_settings = settings.train if "train" in aliases_of(split) else settings.test
    index = _read(source, cache_folder(split_settings.cache_path), settings.trust_cache)
    if not len(index):
        raise DataError(f"No usable image in {index.origin}. {_commonest(index.notes)}")
    dropped_rows = [note for note in index.notes if note.kind in DROPPED_ROW_KINDS]
    if dropped_rows and not len(index.box_rows):
        raise DataError(f"No usable box in {index.origin}. {_commonest(dropped_rows)}")
    if settings.strict and index.notes:
        raise DataError(
            f"{index.notes[0]}. dataset.strict allows no such note, and there are "
            f"{len(index.notes)}. Correct the files, or turn it off."
        )
    return index


def locate(data: StrPath, split: str, settings: CfgNode) -> Source:
    """Find a split, given the `dataset` section of a config."""
    if not isinstance(data, (str, os.PathLike)) or not os.fspath(data):
        raise DataError(f"data must be the path of a dataset, not {data!r}.")
    if not isinstance(split, str) or not split:
        raise DataError(f"split must be a name such as 'train' or 'val', not {split!r}.")
    list_names = {"train": settings.train.file, "val": settings.test.file}
    path = os.path.abspath(os.path.expanduser(data))
    return find_source(path, split, list_names.get(split, ""), settings.name)


def _read(source: Source, folder: Path, trust_cache: bool) -> Index:
    file = cache_file(folder, source)
    index = load_cached(file, key=None) if trust_cache else None
    if index is None:
        listing = list_files(source)
        key = listing_key(listing)
        index = load_cached(file, key)
        if index is None:
            index = scan(listing, source.origin)
            save_cached(file, key, index)
    return index


def _commonest(notes: list[Note] | tuple[Note, ...]) -> str:
    counts = Counter(note.kind for note in notes if note.kind is not Kind.NO_IMAGE)
    kind, count = counts.most_common(1)[0]
    first = next(note for note in notes if note.kind is kind)
    return f"{first}" + (f", and {count - 1} more like it." if count > 1 else ".")
