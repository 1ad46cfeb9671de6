"""Finding an index's images by their file names or paths."""

from __future__ import annotations

import os
from collections import defaultdict
from typing import TYPE_CHECKING, Sequence

from yolo_data.errors import DataError
from yolo_data.storage.paths import is_url, public_part
from yolo_data.support.wording import counted, listed, quoted

if TYPE_CHECKING:
    from yolo_data.index.record import Index


def positions_of_names(index: Index, names: Sequence[str]) -> list[int]:
    """Return the positions of some images in the order given, with all the tiles of each.

    A name is a whole path or its last parts. Failing that, it is one of those without its suffix,
    or a path from the working folder.
    """
    paths = index.paths()
    endings = [public_part(name) if is_url(name) else _normalised(name) for name in names]
    found = _ending_in(paths, endings)
    lacking = [number for number, positions in enumerate(found) if not positions]
    if lacking:
        stems = [os.path.splitext(path)[0] for path in paths]
        for number, positions in zip(lacking, _ending_in(stems, [endings[n] for n in lacking])):
            found[number] = positions
        lacking = [number for number in lacking if not found[number]]
    if lacking:
        real_folder_of = {folder: _real(folder) for folder in set(map(os.path.dirname, paths))}
        real_paths = [f"{real_folder_of[f]}/{name}" for f, name in map(os.path.split, paths)]
        wanted = [
            f"{_real(os.path.dirname(names[n]))}/{os.path.basename(names[n])}" for n in lacking
        ]
        for number, positions in zip(lacking, _ending_in(real_paths, wanted)):
            found[number] = positions
    _refuse_unless_distinct(index, paths, names, found)
    return [position for positions in found for position in positions]


def _normalised(name: str) -> str:
    """Most names need nothing, and a million calls of normpath take seconds."""
    return os.path.normpath(name) if "./" in name or "//" in name else name


def _real(folder: str) -> str:
    if is_url(folder) or "\0" in folder:
        return folder
    return os.path.realpath(os.path.expanduser(folder))


def _ending_in(paths: Sequence[str], endings: Sequence[str]) -> list[list[int]]:
    """Return for each ending the positions of the paths whose last parts it is."""
    positions_of = defaultdict(list)
    for slash_count in {ending.count("/") for ending in endings}:
        for position, path in enumerate(paths):
            parts = path.rsplit("/", slash_count + 1)
            if len(parts) > slash_count:
                positions_of["/".join(parts[-slash_count - 1 :])].append(position)
    return [positions_of.get(ending, []) for ending in endings]


def _refuse_unless_distinct(
    index: Index, paths: Sequence[str], names: Sequence[str], found: Sequence[list[int]]
) -> None:
    unknown = [quoted(name) for name, positions in zip(names, found) if not positions]
    if unknown:
        raise DataError(
            f"{index.origin} lacks {counted(len(unknown), 'image')} of those named: "
            f"{listed(unknown)}. Its paths look like {quoted(paths[0])}."
        )
    seen = set()
    for name, positions in zip(names, found):
        if len(positions) > 1 and len(fitting := sorted({paths[p] for p in positions})) > 1:
            raise DataError(
                f"The name {quoted(name)} fits {len(fitting)} images: {listed(fitting, 2)}. Give "
                "more of its path."
            )
        if positions[0] in seen:
            raise DataError(
                f"images names {paths[positions[0]]} more than once. To draw an image more often, "
                "give the loader image_weights."
            )
        seen.add(positions[0])
