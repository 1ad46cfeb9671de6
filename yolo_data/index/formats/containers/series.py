"""What the names of shards and Parquet files tell: their splits, their order and their gaps."""

from __future__ import annotations

import os
import re
from collections import defaultdict
from typing import Iterable, Sequence

from yolo_data.errors import DataError
from yolo_data.index.formats.signatures import CONTAINER_FORMATS, is_numbered
from yolo_data.index.layout.folders import is_image_name, names_in
from yolo_data.index.layout.splits import split_on_way, split_word_in
from yolo_data.index.notes import Kind, Note
from yolo_data.storage.files import is_folder
from yolo_data.support.wording import listed

_SUFFIXES = tuple(CONTAINER_FORMATS)
_ONE_OF_SEVERAL = re.compile(r"(.*?)[0-9]+-of-([0-9]{1,9})[^/]*")


def in_order(files: Iterable[str]) -> tuple[str, ...]:
    """Put `shard-2.tar` before `shard-10.tar`."""

    def parts(path: str) -> list[int | str]:
        return [int(part) if n % 2 else part for n, part in enumerate(re.split("([0-9]+)", path))]

    return tuple(sorted(files, key=parts))


def by_split(folder: str, files: Sequence[str]) -> dict[str, tuple[str, ...]]:
    """A file's split is in its name, or in its folder's."""
    places: dict[str, tuple[str, ...]] = defaultdict(tuple)
    for file in in_order(files):
        if own := split_on_way(file[len(folder) :]):
            places[own] += (file,)
    only_train = [f for f in places.get("train", ()) if "trainval" not in f[len(folder) :].lower()]
    return {**places, "train": tuple(only_train)} if only_train else dict(places)


def refuse_several(folder: str, files: Sequence[str]) -> None:
    """Folders above one split's files may be versions of one another, as on Hugging Face's hub."""
    subsets = set()
    for parts in (file[len(folder) :].split(os.sep) for file in files):
        depth = next(depth for depth, part in enumerate(parts) if split_word_in(part))
        subsets.add(folder + os.sep.join(parts[:depth]))
    if len(subsets) > 1:
        raise DataError(f"{folder} holds several datasets: {listed(sorted(subsets))}. Name one.")


def files_at(places: Sequence[str]) -> tuple[str, ...]:
    """Expand folders. Return nothing if any place is another file, or has loose images."""
    files: list[str] = []
    for place in places:
        if not is_folder(place):
            own = [place] * place.lower().endswith(_SUFFIXES)
        elif any(map(is_image_name, names_in(place))):
            return ()
        else:
            names = (name for name in names_in(place) if name.endswith(_SUFFIXES))
            own = [os.path.join(place, name) for name in in_order(filter(is_numbered, names))]
        if not own:
            return ()
        files += own
    return tuple(dict.fromkeys(files))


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
