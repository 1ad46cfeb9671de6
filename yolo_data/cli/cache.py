"""Build, list or clear the caches on disk."""

from __future__ import annotations

import argparse
import contextlib
import shutil
from pathlib import Path
from typing import Iterator, NamedTuple

import numpy as np

from yolo_data.cli import options
from yolo_data.config import DEFAULT_CONFIG, Settings
from yolo_data.devices.lanes import HostLane
from yolo_data.errors import DataError, warn
from yolo_data.index import Index, locate, locate_splits, open_index
from yolo_data.index import cache as label_cache
from yolo_data.pixels import HostDecoder, UndecodableError, disk_cache
from yolo_data.pixels.budget import disk_bytes
from yolo_data.pixels.caches import open_caches
from yolo_data.storage import archives
from yolo_data.storage.cache_folder import cache_folder
from yolo_data.support.arguments import checked_mode
from yolo_data.support.progress import map_with_progress

_OTHER_KINDS = {
    "partial": label_cache.PARTIAL_PATTERN,
    "archive": archives.PATTERN,
    "synthetic": "synthetic/*.v[0-9]*",
}
_UNREADABLE = (OSError, EOFError, ValueError, KeyError, TypeError)


class _Entry(NamedTuple):
    path: Path
    kind: str
    origin: str = ""
    remark: str = ""


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("action", choices=("build", "list", "clear"))
    options.add_data_options(parser, DEFAULT_CONFIG)
    parser.add_argument("--mode", choices=tuple(options.SPLITS), help="default: both splits")


def execute(arguments: argparse.Namespace) -> None:
    settings = options.settings_from(arguments)
    origins = None if arguments.data is None else _origins(arguments, settings)
    if arguments.action == "build":
        data = options.required_data(arguments)
        for mode in origins or ():
            _build(open_index(data, options.SPLITS[mode], settings), settings, mode)
    splits = settings.dataset.train, settings.dataset.test
    folders = dict.fromkeys(cache_folder(split.cache_path) for split in splits)
    entries = [
        entry
        for folder in folders
        for entry in _entries(folder)
        if origins is None or entry.origin in origins.values()
    ]
    total = 0
    for entry in entries:
        size = sum(map(disk_bytes, entry.path.rglob("*") if entry.path.is_dir() else [entry.path]))
        print(f"{entry.kind:<10}{size / 1e6:>10.1f} MB  {entry.origin}{entry.remark}")
        total += size
        if arguments.action == "clear":
            _remove(entry.path)
    verb = "Removed" if arguments.action == "clear" else "Found"
    print(f"{verb} {len(entries)} caches, {total / 1e6:.1f} MB, in {', '.join(map(str, folders))}")


def _origins(arguments: argparse.Namespace, settings: Settings) -> dict[str, str]:
    """Name the dataset's splits, by mode. Unless one was asked for, either may be missing."""
    if arguments.mode:
        return {
            checked_mode(arguments.mode): locate(
                arguments.data, options.SPLITS[arguments.mode], settings.dataset
            ).origin
        }
    found, _ = locate_splits(arguments.data, settings.dataset)
    return {
        mode: found[split].origin
        for mode, split in (("train", "train"), ("test", "val"))
        if split in found
    }


def _build(index: Index, settings: Settings, mode: str) -> None:
    settings = settings.changed({f"dataset.{mode}.cache_data": "disk"})
    decoder = HostDecoder(index, settings.model.size, settings.model.input_channels)
    store = open_caches(settings.dataset, mode == "train", decoder, HostLane()).store
    if store is None:
        raise DataError("No cache was built. Set YOLO_DATA_CACHE to a folder that can be written.")

    def add(image_id: int) -> None:
        image = np.empty(decoder.stored_bytes[image_id], np.uint8)
        try:
            if image_id < store.count and not store.load(image_id, image):
                decoder.decode(image_id, decoder.read(image_id), image)
                store.save(image_id, image)
        except UndecodableError as error:
            warn(f"{index.path(image_id)} cannot be decoded: {error}.")

    planned = store.count
    for _ in map_with_progress(add, range(planned), "Caching"):
        pass
    if store.count < planned:
        raise DataError("The cache is not complete. Make room, and build it again to go on.")


def _entries(folder: Path) -> Iterator[_Entry]:
    """Match only our own names, since `cache_path` may be a folder that holds other files."""
    for file in sorted(folder.glob(label_cache.PATTERN)):
        entry = _Entry(file, "labels", remark="unreadable")
        with contextlib.suppress(*_UNREADABLE):
            entry = _Entry(file, "labels", label_cache.origin_of(file))
        yield entry
    for file in sorted(folder.glob(disk_cache.PATTERN)):
        entry = _Entry(file, "pixels", remark="unreadable")
        with contextlib.suppress(*_UNREADABLE):
            origin, size, held, images = disk_cache.contents_of(file)
            entry = _Entry(file, "pixels", origin, f": {held} of {images} images at {size} px")
        yield entry
    for kind, pattern in _OTHER_KINDS.items():
        for path in sorted(folder.glob(pattern)):
            yield _Entry(path, kind, remark=path.name)


def _remove(path: Path) -> None:
    try:
        shutil.rmtree(path) if path.is_dir() else path.unlink()
    except OSError as error:
        raise DataError(f"Cannot remove {path}: {error.strerror}.") from None
