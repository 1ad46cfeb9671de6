"""WebDataset's way to name many shards at once, as in `train-{0000..0029}.tar`."""

from __future__ import annotations

import math
import re
from itertools import product
from typing import Sequence

from yolo_data.errors import DataError
from yolo_data.storage.files import exists
from yolo_data.storage.paths import is_url
from yolo_data.support import limits

_BRACES = re.compile(r"\{([0-9]{1,18}\.\.[0-9]{1,18}|[^{},]*,[^{}]*)\}")


def is_pattern(path: str) -> bool:
    """A local file that has braces in its very name is no pattern."""
    has_braces = path.lower().endswith((".tar", ".parquet")) and _BRACES.search(path) is not None
    return has_braces and (is_url(path) or not exists(path))


def expanded(path: str) -> list[str]:
    """Return the files that a pattern names, in its order. Any other path names itself."""
    if not is_pattern(path):
        return [path]
    pieces = _BRACES.split(path)  # Every second piece is the inside of a pair of braces.
    count = math.prod(len(_choices(inside)) for inside in pieces[1::2])
    if count > limits.PATTERN_FILES:
        raise DataError(
            f"{path} names more than {limits.PATTERN_FILES} files. Name their folder in its place."
        )
    texts = [_texts(piece) if place % 2 else [piece] for place, piece in enumerate(pieces)]
    return list(dict.fromkeys(map("".join, product(*texts))))


def first_named(path: str) -> str:
    """Return the first file of a pattern, without making the others."""
    if not is_pattern(path):
        return path
    return _BRACES.sub(lambda braces: _text(_choices(braces[1])[0], braces[1]), path)


def _choices(inside: str) -> Sequence[int | str]:
    if "," in inside:
        return inside.split(",")
    first, last = map(int, inside.split(".."))
    return range(first, last + 1) if first <= last else range(first, last - 1, -1)


def _texts(inside: str) -> list[str]:
    return [_text(choice, inside) for choice in _choices(inside)]


def _text(choice: int | str, inside: str) -> str:
    """As in a shell, a leading zero at either end of a range pads all its numbers."""
    if isinstance(choice, str):
        return choice
    ends = inside.split("..")
    is_padded = any(len(end) > 1 and end.startswith("0") for end in ends)
    return str(choice).zfill(max(map(len, ends))) if is_padded else str(choice)
