"""`yolo-data cache`: building, listing and clearing the caches on disk."""

from __future__ import annotations

import argparse
import contextlib
import shutil
from pathlib import Path
from typing import Iterator, NamedTuple, Sequence

from yolo_data.cli import options
from yolo_data.config import Settings
from yolo_data.errors import DataError
from yolo_data.index import cache_file as label_cache
from yolo_data.index import fast_start, paths_in
from yolo_data.index.layout.splits import SPLITS
from yolo_data.index.locating import found_sources, innermost
from yolo_data.pixels import disk_cache
from yolo_data.storage import archives, host_lock
from yolo_data.storage.cache_folder import cache_folder, disk_bytes
from yolo_data.support.defaults import SPLIT_OF_MODE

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
    sources: Sequence[str] = ()


def execute(arguments: argparse.Namespace) -> None:
    settings = options.settings_from(arguments)
    modes = [settings.model.mode] if arguments.mode else ["train", "test"]
    if arguments.action == "build":
        from yolo_data.cli.cache_building import build_modes  # No other action needs torch.

        build_modes(options.required_data(arguments), settings, modes)
    splits = settings.dataset.train, settings.dataset.test
    folders = list(dict.fromkeys(cache_folder(split.cache_path) for split in splits))
    entries = [entry for folder in folders for entry in _entries(folder)]
    if arguments.data:
        wanted = [SPLIT_OF_MODE[modes[0]]] if arguments.mode else SPLITS
        owned = [
            entry
            for path in paths_in(arguments.data)
            for entry in _entries_of(path, wanted, entries, folders, settings)
        ]
        entries = [entry for entry in entries if entry in owned]
    total = 0
    for entry in entries:
        size = sum(map(disk_bytes, entry.path.rglob("*") if entry.path.is_dir() else [entry.path]))
        print(f"{entry.kind:<10}{size / 1e6:>10.1f} MB  {entry.origin}{entry.remark}")
        total += size
        if arguments.action == "clear":
            _remove(entry.path)
    if arguments.action == "clear" and not arguments.data:
        for lock in (lock for folder in folders for lock in folder.glob(host_lock.PATTERN)):
            _remove(lock)
    verb = "Removed" if arguments.action == "clear" else "Found"
    print(f"{verb} {len(entries)} caches, {total / 1e6:.1f} MB, in {', '.join(map(str, folders))}")


def _entries_of(
    path: str, splits: Sequence[str], entries: list[_Entry], folders: list[Path], settings: Settings
) -> Iterator[_Entry]:
    """Pick a dataset's caches. An archive is neither downloaded nor unpacked to find them."""
    places = [path]
    if archives.is_archive(path, *folders):
        unpacked = [archives.folder_for(path, folder) for folder in folders]
        places = [innermost(str(folder)) for folder in unpacked if folder.is_dir()]
        if len(splits) > 1:
            yield from (entry for entry in entries if entry.path in unpacked)
    if settings.dataset.val_fraction and "val" in splits:
        splits = [*splits, "train"]
    for place in places:
        sources = found_sources(place, splits[0], settings.dataset)
        origins = [source.origin for split, source in sources.items() if split in splits]
        digests = set(map(disk_cache.source_digest, origins))
        yield from (e for e in entries if e.origin in origins or digests.intersection(e.sources))


def _entries(folder: Path) -> Iterator[_Entry]:
    """Match only our own names, since `cache_path` may be a folder that holds other files."""
    for kind, pattern in (("labels", label_cache.PATTERN), ("journal", fast_start.PATTERN)):
        for file in sorted(folder.glob(pattern)):
            entry = _Entry(file, kind, remark="unreadable")
            with contextlib.suppress(*_UNREADABLE):
                entry = _Entry(file, kind, label_cache.origin_of(file))
            yield entry
    for file in sorted(folder.glob(disk_cache.PATTERN)):
        entry = _Entry(file, "pixels", remark="unreadable")
        with contextlib.suppress(*_UNREADABLE):
            origin, size, held, images, sources = disk_cache.contents_of(file)
            remark = f": {held} of {images} images at {size} px"
            entry = _Entry(file, "pixels", origin, remark, sources)
        yield entry
    for kind, pattern in _OTHER_KINDS.items():
        for path in sorted(folder.glob(pattern)):
            yield _Entry(path, kind, remark=path.name)


def _remove(path: Path) -> None:
    try:
        shutil.rmtree(path) if path.is_dir() else path.unlink()
    except OSError as error:
        raise DataError(f"Cannot remove {path}: {error.strerror}.") from None
