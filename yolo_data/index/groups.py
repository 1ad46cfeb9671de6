"""Which images belong together, so that a split must keep them on one side.

An image's source is the photograph or video that it was made from, as its file name shows. A number
alone shows nothing, since cameras and datasets number unrelated photographs. Each rule needs a
pattern that a tool leaves. Users' splits rest on these rules, so changing one moves images.
"""

from __future__ import annotations

import os
import re
from collections import Counter
from functools import lru_cache
from typing import Any, Iterable, Iterator, Mapping, NamedTuple, Sequence

import numpy as np

from yolo_data.config.dataset_keys import GROUP_KINDS
from yolo_data.errors import DataError
from yolo_data.index.arrays import IndexArrays
from yolo_data.index.copies.near import find_near_copies
from yolo_data.index.parts import split_of
from yolo_data.support.wording import counted, quoted

NO_SOURCE = -1

_VIDEO_SUFFIX = r"[._](?:mp4|m4v|mov|avi|mkv|webm|mpe?g|mts|wmv|flv)"
_NUMBERED_VIDEO = r"(?<![a-z])(?:video|vid|clip|movie|seq|sequence)[-_ ]?\d+"

# All of these see names in lower case, without their suffix. Shards write dots as underscores.
_ROBOFLOW = re.compile(r"(?:_(?:jpe?g|png|bmp|webp|tiff?))?[._]rf[._][0-9a-z]{20,32}(?![0-9a-z])")
_CORNERS = re.compile(r"[-_](\d{1,6})[-_](\d{1,6})[-_](\d{1,6})[-_](\d{1,6})$")
_SLICE = re.compile(
    r"__[\d._]+__\d+___\d+$"  # DOTA's tools: P0001__1024__0___824
    r"|[-_]x\d+[-_]?y\d+$|[-_]y\d+[-_]?x\d+$|[-_]r(?:ow)?\d+[-_]?c(?:ol)?\d+$"
    # These words need a number before them, since ceramic_tile_7 and pizza_slice_2 are photographs.
    r"|(?<=\d)[-_](?:tile|slice|patch|crop)(?:[-_]?\d+)(?:[-_]\d+)*$"
)
_FRAME = re.compile(r"(?:(?<![a-z])|(?<=video)|(?<=key))frame[-_ ]?\d+")
_FRAME_OF_FILE = re.compile(rf"{_VIDEO_SUFFIX}(?:[-_ #]+(?:t=)?|(?=\d))\d[\d._]*$")
_LAST_NUMBER = re.compile(r"[-_ ](?:f|img|image)?[-_]?\d+$")
_VIDEO = re.compile(_NUMBERED_VIDEO)
_VIDEO_FOLDER = re.compile(
    rf"(?:{_NUMBERED_VIDEO}[^/]*|{_VIDEO_SUFFIX})(?:/(?:images|frames|img))?$"
    r"|[^/]/img1$"  # MOTChallenge
    r"|(?:^|/)(?:videos|sequences|clips|frames)/(?!(?:images|imgs?|jpegimages|data)$)[^/]+$"
)
# Every name that a rule above can match has one of these. Most names have none, and end here.
_ANY_PATTERN = re.compile(
    rf"frame|vid|clip|movie|seq|[-_.](?:rf[._]|[xyr]\d|row|tile|slice|patch|crop)|{_VIDEO_SUFFIX}"
    r"|___|\d[-_]\d+[-_]\d+[-_]\d"
)
_UPLOAD_ID = re.compile(r"([0-9a-f]{8})-.")  # Label Studio puts one before each file's name.
# A shard in a path says nothing of an image's source. A Parquet row also has a number.
_CONTAINER = re.compile(r"/[^/]*\.(?:tar|parquet/\d+)(?=/|$)")
_LEAST_RESIZED_SLICE = 64  # The parts of a date or a time differ by less.


class _Name(NamedTuple):
    folder: str  # Without the words that name a split.
    stem: str
    is_in_video_folder: bool


def related_pairs(index: IndexArrays, groups: Any) -> np.ndarray:
    """Return (n, 2) positions in `index.whole` that `groups` links, apart from identical files."""
    whole = index.whole
    if isinstance(groups, str) and groups in GROUP_KINDS:
        if groups == "files":
            return np.empty((0, 2), np.int64)
        if groups == "folders":
            folders = (_CONTAINER.sub("", os.path.dirname(path)) for path in whole.paths())
            return pairs_sharing(_key_ids(folders))
        return np.concatenate([pairs_sharing(source_ids(whole)), find_near_copies(whole, None)])
    pairs = pairs_sharing(_key_ids(_given_keys(index, groups)))
    return index.tiling.parents[pairs] if index.tiling else pairs


def pairs_sharing(ids: np.ndarray) -> np.ndarray:
    """Pair each position with the first that has its id, unless that id is NO_SOURCE."""
    _, firsts, ranks = np.unique(ids, return_index=True, return_inverse=True)
    positions = np.flatnonzero((ids != NO_SOURCE) & (firsts[ranks] != np.arange(len(ids))))
    return np.stack([firsts[ranks[positions]], positions], axis=1)


def connected_components(count: int, pairs: np.ndarray) -> np.ndarray:
    """Return for each of `count` items the lowest one that a chain of pairs leads to."""
    roots = np.arange(count)
    while True:
        pairs = roots[pairs]
        pairs = pairs[pairs[:, 0] != pairs[:, 1]]
        if not len(pairs):
            return roots
        np.minimum.at(roots, pairs.max(axis=1), pairs.min(axis=1))
        while not np.array_equal(higher := roots[roots], roots):
            roots = higher


def _given_keys(index: IndexArrays, groups: Any) -> list[Any]:
    if callable(groups):
        return [groups(path) for path in index.paths()]
    if hasattr(groups, "tolist"):  # The elements of a tensor are never equal as keys.
        groups = groups.tolist()
    if isinstance(groups, (str, bytes, Mapping, set)) or not isinstance(groups, Iterable):
        raise DataError(
            "groups must be 'auto', 'files', 'folders', a list with a key for each image, or a "
            f"function that returns the key of a path. It is {quoted(groups)}."
        )
    keys = list(groups)
    if len(keys) != len(index):
        images = counted(len(index), "tile" if index.tiling else "image")
        raise DataError(f"groups has {counted(len(keys), 'key')}, but the index has {images}.")
    return keys


def _key_ids(keys: Iterable[Any]) -> np.ndarray:
    """Number the keys. None and NaN, which tables have for a missing value, join nothing."""
    id_of: dict[Any, int] = {}
    ids = []
    for key in keys:
        plain_key = key.tolist() if hasattr(key, "tolist") else key
        if isinstance(plain_key, list):  # A row of a table with several columns
            plain_key = tuple(plain_key)
        try:
            is_missing = plain_key is None or bool(plain_key != plain_key)
            ids.append(NO_SOURCE if is_missing else id_of.setdefault(plain_key, len(id_of)))
        except TypeError:
            raise DataError(
                f"A group's key must be text, a number, a tuple or None, not {quoted(key)}."
            ) from None
    return np.array(ids, np.int64)


def source_ids(index: IndexArrays) -> np.ndarray:
    """Return (N,) numbers that the files of one source share, or NO_SOURCE if a name shows none."""
    return _source_ids(_without_upload_ids(list(_names(index))), index.image_wh)


def relatives_by_name(index: IndexArrays, other: IndexArrays) -> np.ndarray:
    """Return (n, 2) positions in `index` and `other` whose names show one source.

    Each image of `other` that has relatives is paired with the first of them.
    """
    names = _without_upload_ids([*_names(index), *_names(other)])
    ids = _source_ids(names, np.concatenate([index.image_wh, other.image_wh]))
    first_ids, other_ids = ids[: len(index)], ids[len(index) :]
    shared = np.setdiff1d(np.intersect1d(first_ids, other_ids), [NO_SOURCE])
    firsts, others = (np.flatnonzero(np.isin(side, shared)) for side in (first_ids, other_ids))
    # If both have a frame_0001, each split has numbered its own videos, and names show nothing.
    first_names = {names[position] for position in firsts.tolist()}
    is_reused = [names[len(index) + position] in first_names for position in others.tolist()]
    others = others[~np.isin(other_ids[others], other_ids[others[np.array(is_reused, bool)]])]
    sources, first_of_source = np.unique(first_ids[firsts], return_index=True)
    partners = firsts[first_of_source[np.searchsorted(sources, other_ids[others])]]
    return np.stack([partners, others], axis=1)


def _source_name(stem: str, image_wh: Sequence[int], is_in_video_folder: bool) -> str | None:
    """Return the name of what a file was made from. It is empty for a video without a name.

    The patterns come off in the reverse of the order in which tools add them: a video is cut into
    frames, those into slices, and Roboflow renames the result.
    """
    name = stem
    if roboflow := _ROBOFLOW.search(name):
        name = name[: roboflow.start()]
    name = _without_frame(_without_slice(name, image_wh), is_in_video_folder)
    return None if name == stem else name


def _without_slice(name: str, image_wh: Sequence[int]) -> str:
    if suffix := _SLICE.search(name):
        return name[: suffix.start()]
    if corners := _CORNERS.search(name):
        x0, y0, x1, y1 = map(int, corners.groups())
        is_padded = any(number != str(int(number)) for number in corners.groups())
        is_resized = min(x1 - x0, y1 - y0) >= _LEAST_RESIZED_SLICE and not is_padded
        if is_resized or [x1 - x0, y1 - y0] == list(image_wh):
            return name[: corners.start()]
    return name


def _without_frame(name: str, is_in_video_folder: bool) -> str:
    if frame := _FRAME.search(name):
        video_after = _VIDEO.search(name, frame.end())
        return name[: frame.start()].rstrip("-_ .") + (video_after.group() if video_after else "")
    if frame := _FRAME_OF_FILE.search(name):
        return name[: frame.start()]
    number = _LAST_NUMBER.search(name)
    if number and _VIDEO.search(name, 0, number.start()):
        return name[: number.start()]
    return name.rstrip("0123456789") if is_in_video_folder else name


def _source_ids(names: Sequence[_Name], image_wh: np.ndarray) -> np.ndarray:
    ids = np.full(len(names), NO_SOURCE)
    id_of: dict[tuple[str, str], int] = {}  # By a folder, and the name of the photograph or video.
    for position, (folder, stem, is_in_video_folder) in enumerate(names):
        if is_in_video_folder or _ANY_PATTERN.search(stem):
            source = _source_name(stem, image_wh[position].tolist(), is_in_video_folder)
            if source is not None:
                ids[position] = id_of.setdefault((folder, source), len(id_of))
    if id_of:  # The photograph itself may lie among its slices.
        for position in np.flatnonzero(ids == NO_SOURCE).tolist():
            name = names[position]
            ids[position] = id_of.get((name.folder, name.stem), NO_SOURCE)
    return ids


def _names(index: IndexArrays) -> Iterator[_Name]:
    roots = [part.root for part in index.parts]
    for path, part_id in zip(index.paths(), index.part_ids.tolist()):
        folder, _, file = path.rpartition("/")
        plain_folder, is_video = _describe_folder(folder, roots[part_id])
        yield _Name(plain_folder, (file.rpartition(".")[0] or file).lower(), is_video)


def _without_upload_ids(names: list[_Name]) -> list[_Name]:
    """Strip Label Studio's ids. A shared id names a video, and ids without letters are dates."""
    matches = enumerate(_UPLOAD_ID.match(name.stem) for name in names)
    ids = {position: match.group(1) for position, match in matches if match}
    if all(map(str.isdecimal, ids.values())):
        return names
    plain_names, counts = list(names), Counter(ids.values())
    for position, upload_id in ids.items():
        if counts[upload_id] == 1:
            stem = names[position].stem[len(upload_id) + 1 :]
            plain_names[position] = names[position]._replace(stem=stem)
    return plain_names


@lru_cache(maxsize=4096)
def _describe_folder(folder: str, root: str) -> tuple[str, bool]:
    """Return a name that a folder has in every split, and whether it holds one video's frames."""
    is_inside = (folder + "/").startswith(os.path.join(root, ""))
    # What lies above the dataset must not count, or moving it would change its split.
    relative_path = _without_splits(folder[len(root) :]) if is_inside else ""
    return _without_splits(folder), bool(_VIDEO_FOLDER.search(relative_path.lower()))


def _without_splits(folder: str) -> str:
    names = []
    for name in _CONTAINER.sub("", folder).split("/"):
        words = [word for word in re.split(r"[-_ ]", name) if not split_of(word)]
        if any(words) and not split_of(name):
            names.append("_".join(words))
    return "/".join(names)
