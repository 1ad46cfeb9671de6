"""WebDataset's patterns that name many shards at once, as in `train-{0000..0029}.tar`."""

from __future__ import annotations

import math
import re
from itertools import product
from typing import Sequence

from yolo_data.errors import DataError
from yolo_data.reading.discovery.view import DatasetView
from yolo_data.storage.paths import is_url
from yolo_data.support import limits

_BRACES = re.compile(r"\{([0-9]{1,18}\.\.[0-9]{1,18}|[^{},]*,[^{}]*)\}")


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
