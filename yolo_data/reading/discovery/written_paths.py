"""Finding what a path in a dataset's own files means, when it may come from another machine."""

from __future__ import annotations

import os
import re
import unicodedata
from collections import Counter, defaultdict
from typing import Iterator, Sequence, Tuple
from urllib.parse import quote

from yolo_data.index.parts import split_of
from yolo_data.reading.discovery.folders import is_image_name, names_in, plain_name, walk
from yolo_data.reading.discovery.splits import split_on_way
from yolo_data.storage.files import (
    can_list,
    exists,
    in_working_folder,
)
from yolo_data.storage.paths import is_url, public_part, resolved
from yolo_data.support.fingerprint import evenly_spaced
from yolo_data.support.remembering import remembered

_FOREIGN_START = re.compile(r"/|\.\./|[A-Za-z]:|[A-Za-z][\w+.-]+:/")
_PROBES = 20
_Place = Tuple[str, str]  # A folder as it is written, and a name.


def normalised(written: str) -> str:
    """A URL is never fetched, so its credentials go before it is joined, tried or stored."""
    return public_part(_with_slashes(written))


def _with_slashes(written: str) -> str:
    path = written.replace("\\", "/")
    return os.path.expanduser(path) if path[:1] == "~" else path


def _without_credentials(written_paths: Sequence[str], root: str) -> list[str]:
    """Do as `normalised`, but keep the part of a URL's query that names its file."""
    paths = list(map(_with_slashes, written_paths))
    public = {url: public_part(url) for url in filter(is_url, paths)}
    with_query = [url for url in public if "?" in url or "#" in url]
    if with_query:
        file_names = {name for _, names in walk(root, []) for name in names}
        public.update({url: _file_of_url(url, file_names) for url in with_query})
        claims = Counter(public.values())
        for number, url in enumerate(with_query):
            if claims[public[url]] > 1:  # `get.jpg?id=1` and `get.jpg?id=2` are two files.
                public[url] += f"?{number}"
    return [public.get(path, path) for path in paths]


def _file_of_url(url: str, file_names: set[str]) -> str:
    address, name = public_part(url), os.path.basename(url)
    if ("?" in name or "#" in name) and name in file_names:  # wget leaves the query in the name.
        return os.path.join(public_part(os.path.dirname(url)), name)
    if is_image_name(url) and not is_image_name(address):  # As Label Studio's `files/?d=val/a.jpg`.
        return os.path.join(address, re.split("[=?#]", url)[-1].lstrip("/"))
    return address


def tails_of(written: str, home: str) -> Iterator[str]:
    """Drop ever more of a stray prefix: a foreign one, Darknet's `data/`, or the way to `home`.

    The last split name is never dropped, since the rest could lead to another split's images.
    """
    parts = [part for part in written.split("/") if part not in ("", ".")]
    split_places = [place for place, part in enumerate(parts) if split_of(part)]
    for count in range(1, (split_places or [len(parts)])[-1] + 1):
        is_stray = parts[:count] == ["data"] or parts[count - 1] == os.path.basename(home)
        if is_stray or _FOREIGN_START.match(written + "/"):
            yield "/".join(parts[count:])


def located_images(
    written_paths: Sequence[str], homes: Sequence[str], root: str, split: str | None
) -> list[str]:
    """Return an absolute path for each written one, which is relative to one of `homes`.

    All files of a written folder go to one real folder. So a missing file is never replaced by
    another of the same name, and no two written folders are merged by dropping their prefixes.
    Only where a path has no folder, or one that leads nowhere, is its name sought under `root`.
    """
    places = [os.path.split(path) for path in _without_credentials(written_paths, root)]
    found, unplaced = _real_folders(places, homes)
    prefixes = {folder: os.path.join(real, "") for folder, real in found.items()}
    paths = {place: prefixes[place[0]] + place[1] for place in places}
    held = {folder: _names_held(folder) for folder in set(found.values())}
    missing = [place for place in paths if place[1] not in held[found[place[0]]]]
    for folder, name in missing:
        paths[folder, name] = _as_stored(found[folder], name)
    lost = [
        place
        for place in missing
        if (not place[0] or place[0] in unplaced) and not exists(paths[place])
    ]
    if lost:
        paths.update(_namesakes(lost, root, split, set(paths.values())))
    return [paths[place] for place in places]


def _real_folders(places: list[_Place], homes: Sequence[str]) -> tuple[dict[str, str], set[str]]:
    """Return the real folder of each written one, and the written ones that were not found."""
    names_by_folder = defaultdict(list)
    for folder, name in places:
        names_by_folder[folder].append(name)
    direct, found, unplaced = {}, {}, set()
    for folder, names in names_by_folder.items():
        direct[folder] = [resolved(home, folder) for home in homes]
        stripped = [resolved(home, tail) for home in homes for tail in tails_of(folder, home)]
        # Darknet's lists are relative to the working folder.
        guesses = [
            *direct[folder],
            *stripped,
            *(in_working_folder(folder, homes[0]) if folder else ()),
        ]
        probes = evenly_spaced(names, _PROBES)
        hits = (g for g in guesses if any(exists(_as_stored(g, name)) for name in probes))
        hit = next(hits, None)
        found[folder] = hit or guesses[0]
        if not hit:
            unplaced.add(folder)
    claims = Counter((found[folder], name) for folder, name in set(places))
    for folder, name in places:
        if claims[found[folder], name] > 1 and found[folder] not in direct[folder]:
            found[folder] = direct[folder][0]
    return found, unplaced


def _namesakes(
    lost: list[_Place], root: str, split: str | None, taken: set[str]
) -> dict[_Place, str]:
    """Find each name that only one path wants, and that only one file of the split has."""
    files = _images_by_name(root)
    has_splits = any(own for namesakes in files.values() for own, _ in namesakes)
    wanted = Counter(plain_name(name) for _, name in lost)
    found = {}
    for folder, name in lost:
        own = split_on_way(folder) or split
        paths = [
            path
            for file_split, path in files.get(plain_name(name), ())
            if file_split == own or not (own and has_splits)
        ]
        if len(paths) == wanted[plain_name(name)] == 1 and paths[0] not in taken:
            found[folder, name] = paths[0]
    return found


@remembered
def _images_by_name(root: str) -> dict[str, list[tuple[str | None, str]]]:
    """Return the split and the path of every image under `root`."""
    files = defaultdict(list)
    for folder, names in walk(root, []):
        split = split_on_way(folder[len(root) :])
        for name in filter(is_image_name, names):
            # CVAT names the frames of a video without their suffix.
            for written in (name, name.rpartition(".")[0]):
                files[plain_name(written)].append((split, os.path.join(folder, name)))
    return files


def _names_held(folder: str) -> set[str]:
    return set(names_in(folder)) if can_list(folder) else set()


def _as_stored(folder: str, name: str) -> str:
    """Allow for percent-encoding, and for accents that macOS has taken apart, on either side."""
    path, plain = os.path.join(folder, name), os.path.join(folder, plain_name(name))
    encoded = os.path.join(folder, quote(name, errors="replace"))
    if path == plain == encoded:
        return path
    spellings = (path, *(unicodedata.normalize(form, plain) for form in ("NFC", "NFD")), encoded)
    return next(filter(exists, spellings), path)
