"""Finding what a written path means. It may come from another machine, or be a pattern.

A pattern is WebDataset's name for many shards at once, as in `train-{0000..0029}.tar`.
"""

from __future__ import annotations

import math
import os
import re
import unicodedata
from collections import Counter, defaultdict
from itertools import product
from typing import Iterator, Sequence, Tuple
from urllib.parse import quote

from yolo_data.errors import DataError
from yolo_data.index.parts import split_of
from yolo_data.reading.discovery.names import is_image_name, plain_name, split_in_path
from yolo_data.reading.discovery.view import DatasetView, memoized
from yolo_data.storage.paths import is_url, public_part, resolved
from yolo_data.support import limits
from yolo_data.support.fingerprint import evenly_spaced

_FOREIGN_START = re.compile(r"/|\.\./|[A-Za-z]:|[A-Za-z][\w+.-]+:/")
_BRACES = re.compile(r"\{([0-9]{1,18}\.\.[0-9]{1,18}|[^{},]*,[^{}]*)\}")
_PROBES = 20
_Written = Tuple[str, str]  # A folder as it is written, and a file's name.


def located_images(
    view: DatasetView,
    written_paths: Sequence[str],
    base_folders: Sequence[str],
    root: str,
    split: str | None,
) -> list[str]:
    """Return an absolute path for each written one, which is relative to one of `base_folders`.

    All files of a written folder go to one real folder. So a missing file is never replaced by
    another of the same name, and no two written folders are merged by dropping their prefixes.
    Only where a path has no folder, or one that leads nowhere, is its name sought under `root`.
    """
    entries = [os.path.split(path) for path in _without_credentials(view, written_paths, root)]
    real_folders, unfound_folders = _real_folders(view, entries, base_folders)
    prefixes = {folder: os.path.join(real, "") for folder, real in real_folders.items()}
    paths = {entry: prefixes[entry[0]] + entry[1] for entry in entries}
    stored_names = {
        folder: set(view.names_in(folder)) if view.can_list(folder) else set()
        for folder in set(real_folders.values())
    }
    missing = [entry for entry in paths if entry[1] not in stored_names[real_folders[entry[0]]]]
    lost = []
    for folder, name in missing:
        paths[folder, name] = _as_stored(view, real_folders[folder], name)
        if (not folder or folder in unfound_folders) and not view.exists(paths[folder, name]):
            lost.append((folder, name))
    if lost:
        paths.update(_found_by_name(view, lost, root, split, set(paths.values())))
    return [paths[entry] for entry in entries]


def normalised(written: str) -> str:
    """A URL is never fetched, so its credentials go before it is joined, tried or stored."""
    return public_part(_with_slashes(written))


def shortened_paths(written: str, base_folder: str) -> Iterator[str]:
    """Drop ever more of a stray prefix: another machine's, Darknet's `data/`, or `base_folder`.

    The last split name is never dropped, since what is left could lead to another split's images.
    """
    parts = [part for part in written.split("/") if part not in ("", ".")]
    split_positions = [position for position, part in enumerate(parts) if split_of(part)]
    most_dropped = split_positions[-1] if split_positions else len(parts)
    for count in range(1, most_dropped + 1):
        is_stray = parts[:count] == ["data"] or parts[count - 1] == os.path.basename(base_folder)
        if is_stray or _FOREIGN_START.match(written + "/"):
            yield "/".join(parts[count:])


def _with_slashes(written: str) -> str:
    path = written.replace("\\", "/")
    return os.path.expanduser(path) if path[:1] == "~" else path


def _without_credentials(view: DatasetView, written_paths: Sequence[str], root: str) -> list[str]:
    """Normalise paths, but keep the part of a URL's query that names its file."""
    paths = list(map(_with_slashes, written_paths))
    public = {url: public_part(url) for url in filter(is_url, paths)}
    with_query = [url for url in public if "?" in url or "#" in url]
    if with_query:
        file_names = {name for _, names in view.walk(root, []) for name in names}
        public.update({url: _file_of_url(url, file_names) for url in with_query})
        counts = Counter(public.values())
        for number, url in enumerate(with_query):
            if counts[public[url]] > 1:  # `get.jpg?id=1` and `get.jpg?id=2` are two files.
                public[url] += f"?{number}"
    return [public.get(path, path) for path in paths]


def _file_of_url(url: str, file_names: set[str]) -> str:
    address, name = public_part(url), os.path.basename(url)
    if ("?" in name or "#" in name) and name in file_names:  # wget leaves the query in the name.
        return os.path.join(public_part(os.path.dirname(url)), name)
    if is_image_name(url) and not is_image_name(address):  # As Label Studio's `files/?d=val/a.jpg`.
        return os.path.join(address, re.split("[=?#]", url)[-1].lstrip("/"))
    return address


def _real_folders(
    view: DatasetView, entries: list[_Written], base_folders: Sequence[str]
) -> tuple[dict[str, str], set[str]]:
    """Return the real folder of each written one, and the written ones that were not found."""
    names_by_folder = defaultdict(list)
    for folder, name in entries:
        names_by_folder[folder].append(name)
    as_written, real_folders, unfound = {}, {}, set()
    for folder, names in names_by_folder.items():
        as_written[folder] = [resolved(base, folder) for base in base_folders]
        guesses = list(as_written[folder])
        for base in base_folders:
            guesses += [resolved(base, path) for path in shortened_paths(folder, base)]
        if folder:  # Darknet's lists are relative to the working folder.
            guesses += view.storage.in_working_folder(folder, base_folders[0])
        probes = evenly_spaced(names, _PROBES)
        for guess in guesses:
            if any(view.exists(_as_stored(view, guess, name)) for name in probes):
                real_folders[folder] = guess
                break
        else:
            real_folders[folder] = guesses[0]
            unfound.add(folder)
    counts = Counter((real_folders[folder], name) for folder, name in set(entries))
    for folder, name in entries:
        real = real_folders[folder]
        if counts[real, name] > 1 and real not in as_written[folder]:
            real_folders[folder] = as_written[folder][0]
    return real_folders, unfound


def _found_by_name(
    view: DatasetView, lost: list[_Written], root: str, split: str | None, taken: set[str]
) -> dict[_Written, str]:
    """Find each name that only one path wants, and that only one file of the split has."""
    images = _images_by_name(view, root)
    has_splits = any(image_split for namesakes in images.values() for image_split, _ in namesakes)
    request_counts = Counter(plain_name(name) for _, name in lost)
    found = {}
    for folder, name in lost:
        wanted_split = split_in_path(folder) or split
        paths = [
            path
            for image_split, path in images.get(plain_name(name), ())
            if image_split == wanted_split or not (wanted_split and has_splits)
        ]
        if len(paths) == 1 and request_counts[plain_name(name)] == 1 and paths[0] not in taken:
            found[folder, name] = paths[0]
    return found


@memoized
def _images_by_name(view: DatasetView, root: str) -> dict[str, list[tuple[str | None, str]]]:
    """Return the split and the path of every image under `root`."""
    images = defaultdict(list)
    for folder, names in view.walk(root, []):
        split = split_in_path(folder, root)
        for name in filter(is_image_name, names):
            # CVAT names the frames of a video without their suffix.
            for written in (name, name.rpartition(".")[0]):
                images[plain_name(written)].append((split, os.path.join(folder, name)))
    return images


def _as_stored(view: DatasetView, folder: str, name: str) -> str:
    """Allow for percent-encoding, and for accents that macOS has taken apart, on either side."""
    path, plain = os.path.join(folder, name), os.path.join(folder, plain_name(name))
    encoded = os.path.join(folder, quote(name, errors="replace"))
    if plain == path and encoded == path:
        return path
    spellings = (path, *(unicodedata.normalize(form, plain) for form in ("NFC", "NFD")), encoded)
    return next(filter(view.exists, spellings), path)


# Patterns


def is_pattern(view: DatasetView, path: str) -> bool:
    """A local file that has braces in its very name is no pattern."""
    has_braces = path.lower().endswith((".tar", ".parquet")) and _BRACES.search(path) is not None
    return has_braces and (is_url(path) or not view.exists(path))


def expanded(view: DatasetView, path: str) -> list[str]:
    """Return the files that a pattern names, in its order. Any other path names itself."""
    if not is_pattern(view, path):
        return [path]
    if math.prod(len(_choices(inside)) for inside in _BRACES.findall(path)) > limits.PATTERN_FILES:
        raise DataError(
            f"{path} names more than {limits.PATTERN_FILES} files. Name their folder in its place."
        )
    pieces = []
    for position, piece in enumerate(_BRACES.split(path)):
        if position % 2:  # Every second piece is the inside of a pair of braces.
            pieces.append([_text(choice, piece) for choice in _choices(piece)])
        else:
            pieces.append([piece])
    return list(dict.fromkeys(map("".join, product(*pieces))))


def first_named(view: DatasetView, path: str) -> str:
    """Return the first file of a pattern, without making the others."""
    if not is_pattern(view, path):
        return path
    return _BRACES.sub(lambda braces: _text(_choices(braces[1])[0], braces[1]), path)


def _choices(inside: str) -> Sequence[int | str]:
    if "," in inside:
        return inside.split(",")
    first, last = map(int, inside.split(".."))
    return range(first, last + 1) if first <= last else range(first, last - 1, -1)


def _text(choice: int | str, inside: str) -> str:
    """As in a shell, a leading zero at either end of a range pads all its numbers."""
    if isinstance(choice, str):
        return choice
    ends = inside.split("..")
    is_padded = any(len(end) > 1 and end.startswith("0") for end in ends)
    return str(choice).zfill(max(map(len, ends))) if is_padded else str(choice)
