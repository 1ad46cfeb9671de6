"""The keys of a record that are not read, but whose names say that they hold labels."""

from __future__ import annotations

import re
from functools import lru_cache
from typing import Any, Mapping, NamedTuple

from yolo_data.errors import DataError
from yolo_data.reading.discovery.splits import words_of

READ_KEYS = (
    *("boxes", "classes", "size", "polygons", "masks", "keypoints"),
    *("iscrowd", "ignore", "difficult"),
)
_NOT_LABELS = ("image", "pixel_mask", "attention_mask")
_LABEL_WORD = re.compile(
    r"(?:b?box|label|class|categor(?:y|ie)|annotation|ann|object|target|instance|region|shape"
    r"|(?:is)?crowd|ignore|difficult|track)(?:e?s)?"
)


class _ShapeKind(NamedTuple):
    word: re.Pattern[str]
    keys: tuple[str, ...]  # Those that are read. If a record has one, it came from the other.
    remedy: str


_SHAPE_KINDS = (
    _ShapeKind(
        re.compile(
            r"(?:mask|bitmap|rle|seg|segm|segment|segmentation|poly|polygon|contour|outline)s?"
        ),
        ("polygons", "masks"),
        "Give outlines as 'polygons' or 'masks'",
    ),
    _ShapeKind(
        re.compile(r"(?:keypoint|kp|kpt|landmark|joint)s?"),
        ("keypoints",),
        "Give keypoints as 'keypoints'",
    ),
    _ShapeKind(
        re.compile(r"(?:obb|rb?box|oriented|rotated|angle|rotation|theta|quad|xywhr)(?:e?s)?"),
        ("polygons", "masks"),
        "Give the four corners of each turned box as 'polygons'",
    ),
)


def unread_label_keys(record: Mapping[Any, Any], box_count: int, position: int) -> list[str]:
    """Refuse shapes under another name. Return the other keys that look like labels."""
    unread = []
    for key in record:
        if key in READ_KEYS or not _looks_like_labels(key) or _length(record[key]) == 0:
            continue
        kind = _shape_kind(key)
        is_per_box = _length(record[key]) == box_count
        if kind and is_per_box and all(record.get(read) is None for read in kind.keys):
            raise DataError(
                f"Record {position} has an entry for each box under {key!r}, which is not read. "
                f"{kind.remedy}, or leave that key out."
            )
        unread.append(key)
    return unread


@lru_cache(maxsize=1024)
def _looks_like_labels(key: object) -> bool:
    if not isinstance(key, str) or key in _NOT_LABELS:
        return False
    words = _words(key)
    is_of_the_image = words[-1:] == ["shape"]  # Such as `ori_shape`.
    return not is_of_the_image and bool(_shape_kind(key) or any(map(_LABEL_WORD.fullmatch, words)))


def _shape_kind(key: str) -> _ShapeKind | None:
    return next((kind for kind in _SHAPE_KINDS if any(map(kind.word.fullmatch, _words(key)))), None)


def _words(key: str) -> list[str]:
    return [word.lower() for word in words_of(key)]


def _length(value: Any) -> int | None:
    """Return the number of entries, 0 for None, and None for a single value such as a text."""
    if value is None:
        return 0
    is_list = isinstance(value, (list, tuple)) or getattr(value, "ndim", 0) > 0
    return len(value) if is_list else None
