"""`yolo-data cache`: building, listing and clearing the caches on disk."""

from __future__ import annotations

import argparse
import contextlib
import re
from pathlib import Path
from typing import Iterator, NamedTuple, Sequence

import numpy as np

from yolo_data.cli import options
from yolo_data.config import Settings
from yolo_data.errors import DataError, ignoring_bad_input, warn
from yolo_data.index import Index
from yolo_data.index.copies import near as copies_cache
from yolo_data.index.parts import SPLITS
from yolo_data.pixels import disk_cache
from yolo_data.pixels.decoder import HostDecoder
from yolo_data.pixels.surveys import decode_each
from yolo_data.plan.settling import settled
from yolo_data.reading import Data, check_val_mode, label_cache, open_split, paths_in
from yolo_data.reading.discovery.roots import unwrapped_archive
from yolo_data.reading.discovery.splits import MissingSplitError
from yolo_data.reading.discovery.view import DatasetView
from yolo_data.reading.finding import found_sources
from yolo_data.storage import archives
from yolo_data.storage.archives import versions
from yolo_data.storage.cache_folder import cache_folder, disk_bytes
from yolo_data.storage.files import Storage
from yolo_data.storage.locks import LOCK_PATTERN
from yolo_data.support.atomic import remove_folder_atomically
from yolo_data.support.defaults import SPLIT_OF_MODE
from yolo_data.synthetic import is_synthetic_dataset

# Only our own names may match, since `cache_path` may be a folder that holds other files.
_FILE_NAME = re.compile(r"(?:[0-9a-f]{24}|[0-9a-f]{16}-[0-9a-f]{16})\.v\d+\.[\w.]+")
_LOCK_NAME = re.compile(r"[0-9a-f]{24}\.[0-9a-f]{8}\.lock")
_VERSION_AND_DRAFT = r"\.v\d+(?:(?:\.[0-9a-f]{16})?\.partial)?"
_SHAPES_NAME = re.compile(r"\d+(?:-pose|-segment)?" + _VERSION_AND_DRAFT)
_MULTIMODAL_NAME = re.compile(r"(?:captions|dialogs|regions)(?:-\d+){3}" + _VERSION_AND_DRAFT)
_IN_USE = "since a run is using it. Clear it again when that has ended."
_LINKED_TO = (
    "since release 0.3.0 unpacked it, and exports that were made then link to its images. Export "
    "those again, which copies the images. Then remove it with --force."
)
_UNREADABLE = (OSError, EOFError, ValueError, KeyError, TypeError)


class _Entry(NamedTuple):
    """One cache on disk: a file or a folder."""

    path: Path
    kind: str
    origin: str = ""  # The split that it was made from.
    remark: str = ""
    sources: Sequence[str] = ()  # For pixels, a digest of the origin of each dataset in the mix.


def cache_command(arguments: argparse.Namespace) -> None:
    settings = options.settings_from(arguments)
    modes = [settings.model.mode] if arguments.mode else ["train", "test"]
    if arguments.action == "build":
        _build_modes(options.required_data(arguments), settings, modes)
    splits = settings.dataset.train, settings.dataset.test
    folders = list(dict.fromkeys(cache_folder(split.cache_path) for split in splits))
    entries = [entry for folder in folders for entry in _entries(folder)]
    if arguments.data:
        wanted = [SPLIT_OF_MODE[modes[0]]] if arguments.mode else SPLITS
        of_data = [
            entry
            for path in paths_in(arguments.data)
            for entry in _entries_of(path, wanted, entries, folders, settings)
        ]
        entries = [entry for entry in entries if entry in of_data]
    count = total = 0
    for entry in entries:
        size = _size_of(entry.path)
        if arguments.action == "clear" and (reason := _remove_or_say_why(entry, arguments.force)):
            print(f"Kept {entry.path} ({size / 1e6:.1f} MB), {reason}")
            continue
        print(f"{entry.kind:<10}{size / 1e6:>10.1f} MB  {entry.origin}{entry.remark}")
        count, total = count + 1, total + size
    if arguments.action == "clear" and not arguments.data:
        for folder in folders:
            for lock in _named(folder, LOCK_PATTERN, _LOCK_NAME):
                _remove_or_say_why(_Entry(lock, "lock"), arguments.force)
    verb = "Removed" if arguments.action == "clear" else "Found"
    print(f"{verb} {count} caches, {total / 1e6:.1f} MB, in {', '.join(map(str, folders))}")


def _build_modes(data: Data, settings: Settings, modes: Sequence[str]) -> None:
    """Fill the pixel cache of each mode. Of two modes, one may lack its split."""
    absences = []
    for mode in modes:
        try:
            index = open_split(data, SPLIT_OF_MODE[mode], settings)
            check_val_mode(index, data, mode)
            _build(index, settled(settings, index, data, mode == "train"), mode == "train")
        except MissingSplitError as error:
            absences.append(error)
    if len(absences) == len(modes):
        raise absences[0]


def _build(index: Index, settings: Settings, is_training: bool) -> None:
    decoder = HostDecoder.for_mode(index, settings, is_training)
    store = disk_cache.open_disk_cache(settings.dataset, is_training, decoder)
    if store is None:
        raise DataError("No cache was built. Set YOLO_DATA_CACHE to a folder that can be written.")

    if store.is_read_only:
        if store.count < len(index):
            raise DataError(
                f"{store.file} is not complete, and cannot be written. Set YOLO_DATA_CACHE to a "
                "folder that can."
            )
        return

    def is_missing(image_id: int) -> bool:
        image = np.empty(decoder.stored_bytes[image_id], np.uint8)
        return image_id < store.count and not store.load(image_id, image)

    planned = store.count
    for image_id, reason in decode_each(decoder, "Caching", is_missing, store.save):
        warn(f"{index.path(image_id)} cannot be decoded: {reason}.")
    if store.count < planned:
        raise DataError("The cache is not complete. Make room, and build it again to go on.")


def _entries_of(
    path: str, splits: Sequence[str], entries: list[_Entry], folders: list[Path], settings: Settings
) -> Iterator[_Entry]:
    """Pick a dataset's caches. An archive is neither downloaded nor unpacked to find them."""
    unpacked = [each for folder in folders for each in versions.Versions(path, folder).folders()]
    if not unpacked:
        if not archives.is_archive(path, folders[0], Storage()):
            yield from _entries_of_dataset(path, splits, entries, settings)
        return
    for folder in unpacked:
        if len(splits) > 1:
            yield from (e for e in entries if e.path == folder or f"/{folder.name}" in e.origin)
        with ignoring_bad_input():  # An archive need not hold a dataset.
            root = unwrapped_archive(DatasetView(Storage()), str(folder))
            yield from _entries_of_dataset(root, splits, entries, settings)


def _entries_of_dataset(
    path: str, splits: Sequence[str], entries: list[_Entry], settings: Settings
) -> Iterator[_Entry]:
    if settings.dataset.val_fraction and "val" in splits:
        splits = [*splits, "train"]
    sources = found_sources(path, splits[0], settings.dataset)
    origins = [source.origin for split, source in sources.items() if split in splits]
    digests = set(map(disk_cache.source_digest, origins))
    yield from (e for e in entries if e.origin in origins or digests.intersection(e.sources))


def _entries(folder: Path) -> Iterator[_Entry]:
    """Find all caches in one cache folder."""
    patterns = {
        "labels": label_cache.PATTERN,
        "journal": label_cache.JOURNAL_PATTERN,
        "copies": copies_cache.PATTERN,
    }
    for kind, pattern in patterns.items():
        for file in _named(folder, pattern, _FILE_NAME):
            entry = _Entry(file, kind, remark="unreadable")
            with contextlib.suppress(*_UNREADABLE):
                entry = _Entry(file, kind, label_cache.origin_of(file))
            yield entry
    for file in _named(folder, disk_cache.PATTERN, _FILE_NAME):
        entry = _Entry(file, "pixels", remark="unreadable")
        with contextlib.suppress(*_UNREADABLE):
            origin, size, held, images, sources = disk_cache.contents_of(file)
            remark = f": {held} of {images} images at {size} px"
            entry = _Entry(file, "pixels", origin, remark, sources)
        yield entry
    for pattern in (label_cache.PARTIAL_PATTERN, copies_cache.PARTIAL_PATTERN):
        for file in _named(folder, pattern, _FILE_NAME):
            yield _Entry(file, "partial", remark=file.name)
    for path, origin in versions.all_folders(folder).items():
        yield _Entry(path, "archive", remark=f"{origin} ({path.name})" if origin else path.name)
    for path in _named(folder, "synthetic/*", _SHAPES_NAME):
        if path.suffix == ".partial" or is_synthetic_dataset(path):  # `2024.v1` may be a user's.
            yield _Entry(path, "synthetic", remark=path.name)
    for path in _named(folder, "synthetic/*", _MULTIMODAL_NAME):
        yield _Entry(path, "synthetic", remark=path.name)


def _named(folder: Path, pattern: str, name: re.Pattern[str]) -> list[Path]:
    return sorted(path for path in folder.glob(pattern) if name.fullmatch(path.name))


def _size_of(path: Path) -> int:
    size = 0
    with contextlib.suppress(FileNotFoundError):  # Another process may be at work in it.
        files = path.rglob("*") if path.is_dir() else [path]
        for file in files:
            size += disk_bytes(file)
    return size


def _remove_or_say_why(entry: _Entry, is_forced: bool) -> str:
    """Remove a cache and return "", or else return the reason why the cache stays."""
    try:
        if entry.kind == "archive":
            if versions.is_legacy(entry.path) and not is_forced:
                return _LINKED_TO
            versions.remove(entry.path)
        elif entry.path.is_dir():
            remove_folder_atomically(entry.path)
        else:
            entry.path.unlink(missing_ok=True)
    except BlockingIOError:
        return _IN_USE
    except OSError as error:
        raise DataError(f"Cannot remove {entry.path}: {error.strerror}.") from None
    return ""
