"""What the names of shards and Parquet files tell: their splits, their order and their gaps."""

from __future__ import annotations

import os
import re
from collections import defaultdict
from typing import Iterable, Sequence

from yolo_data.errors import DataError
from yolo_data.index.notes import Kind, Note
from yolo_data.index.parts import split_of
from yolo_data.reading.discovery.braces import expanded
from yolo_data.reading.discovery.folders import is_image_name, names_in, walk
from yolo_data.reading.discovery.splits import are_split_names, split_on_way, split_word_in
from yolo_data.reading.formats.signatures import CONTAINER_FORMATS, is_numbered
from yolo_data.storage.files import is_folder
from yolo_data.support.wording import listed

_SUFFIXES = tuple(CONTAINER_FORMATS)
_NUMBER_IN_SERIES = re.compile(r"[-_.]?[0-9]+(?:-of-[0-9]+.*)?\Z")
_ONE_OF_SEVERAL = re.compile(r"(.*?)[0-9]+-of-([0-9]{1,9})[^/]*")


def in_order(files: Iterable[str]) -> tuple[str, ...]:
    """Put `shard-2.tar` before `shard-10.tar`."""

    def parts(path: str) -> list[int | str]:
        return [int(part) if n % 2 else part for n, part in enumerate(re.split("([0-9]+)", path))]

    return tuple(sorted(files, key=parts))


def by_split(folder: str, files: Sequence[str]) -> dict[str, tuple[str, ...]]:
    """Sort files into splits by their names and folders, with the rules of loose images.

    Exact names come first. A name that only mentions a split counts where no other has that split,
    and only if the dataset has splits at all, so `train_station` and `crash_test` make none.
    """
    ways = _without_idle_stems({file: _way_of(file, folder) for file in in_order(files)})
    stems_are_splits = are_split_names({way[-1] for way in ways.values() if not split_of(way[-1])})
    exact: dict[str, list[str]] = defaultdict(list)
    mentioned: dict[str, list[str]] = defaultdict(list)
    for file, (*folders, stem) in ways.items():
        by_stem = split_word_in(stem) if stems_are_splits else split_of(stem)
        if name := by_stem or next(filter(split_of, reversed(folders)), None):
            exact[name].append(file)
        elif name := split_on_way("/".join(ways[file])):
            mentioned[name].append(file)
    if not exact and not are_split_names({name for way in ways.values() for name in way}):
        return {}
    found = set(map(split_of, exact))
    places = {**exact, **{name: mentioned[name] for name in mentioned if name not in found}}
    train = places.get("train", [])
    if without_val := [file for file in train if "trainval" not in file[len(folder) :].lower()]:
        places["train"] = without_val
    return {name: tuple(split_files) for name, split_files in places.items()}


def _way_of(file: str, folder: str) -> list[str]:
    """Return the folders that lead to a file, and then its name without its number and suffix."""
    *folders, name = file[len(folder) :].split(os.sep)
    return [*folders, _NUMBER_IN_SERIES.sub("", name.rpartition(".")[0])]


def _without_idle_stems(ways: dict[str, list[str]]) -> dict[str, list[str]]:
    """Where folders make splits, a name that all the files of one share says nothing.

    Hugging Face's `datasets` calls a lone split `train`, which gives `val/train-00000.parquet`.
    """
    if not are_split_names({name for way in ways.values() for name in way[:-1]}):
        return ways
    named_splits = defaultdict(set)
    for *folders, stem in ways.values():
        named_splits[tuple(folders)].add(split_word_in(stem))
    plain_ways = {}
    for file, (*folders, stem) in ways.items():
        is_idle = any(map(split_word_in, folders)) and len(named_splits[tuple(folders)]) == 1
        plain_ways[file] = [*folders, "" if is_idle else stem]
    return plain_ways


def refuse_several(folder: str, files: Sequence[str]) -> None:
    """Folders above one split's files may be versions of one another, as on Hugging Face's hub."""
    subsets = set()
    for parts in (file[len(folder) :].split(os.sep) for file in files):
        depth = next(depth for depth, part in enumerate(parts) if split_word_in(part))
        subsets.add(folder + os.sep.join(parts[:depth]))
    if len(subsets) > 1:
        raise DataError(f"{folder} holds several datasets: {listed(sorted(subsets))}. Name one.")


def files_under(folder: str, suffix: str) -> list[str]:
    paths = (os.path.join(parent, name) for parent, names in walk(folder, []) for name in names)
    return [path for path in paths if path.lower().endswith(suffix)]


def files_at(places: Sequence[str]) -> tuple[str, ...]:
    """Expand folders and patterns. Give nothing if a place is another file, or has loose images."""
    files: list[str] = []
    for place in places:
        found = _in_folder(place) if is_folder(place) else expanded(place)
        if not found or not found[0].lower().endswith(_SUFFIXES):
            return ()
        files += found
    return tuple(dict.fromkeys(files))


def _in_folder(folder: str) -> tuple[str, ...]:
    """Return all its shards, or else its tables, since img2dataset puts one beside each shard."""
    for _, names in walk(folder, []):
        if any(map(is_image_name, names)):
            return ()
        if any(name.lower().endswith(_SUFFIXES) for name in names):
            return in_order(files_under(folder, ".tar") or files_under(folder, ".parquet"))
    return ()


def gaps_in(files: Sequence[str]) -> list[Note]:
    """Note what a download has left out or left compressed. Refuse what an older one left."""
    totals: dict[str, dict[int, list[str]]] = defaultdict(lambda: defaultdict(list))
    for file in files:
        if match := _ONE_OF_SEVERAL.fullmatch(file):
            totals[match[1]][int(match[2])].append(file)
    notes = []
    for by_total in totals.values():
        (total, own), *others = by_total.items()
        if others or len(own) > total:
            raise DataError(
                f"{own[0]} and {(others[0][1] if others else own[1:])[0]} may belong to different "
                "versions of the dataset. Remove the files of the older one."
            )
        if len(own) < total:
            notes.append(Note(Kind.MISSING_SHARD, own[0], detail=f"{len(own)} of {total} found"))
    for folder in dict.fromkeys(map(os.path.dirname, files)):
        names = set(names_in(folder))
        for name in sorted(filter(is_numbered, names)):
            unpacked = re.sub(r"\.(?:tar\.gz|tgz)\Z", ".tar", name)
            if unpacked not in names:
                notes.append(Note(Kind.COMPRESSED_SHARD, os.path.join(folder, name)))
    return notes
