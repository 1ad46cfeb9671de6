"""Reading the labels of a record: its boxes, classes, flags, polygons, masks and keypoints.

Each function takes the record's `position` in its source, to name it in errors.
"""

from __future__ import annotations

import re
from functools import lru_cache
from typing import Any, Mapping, NamedTuple, Sequence

import numpy as np
from PIL import Image

from yolo_data.errors import DataError
from yolo_data.imaging.headers import Header
from yolo_data.index.notes import Kind
from yolo_data.reading.discovery.names import words_of
from yolo_data.reading.labels.fields import numbers
from yolo_data.reading.labels.image_labels import ImageLabels, ShapeDigest
from yolo_data.reading.labels.masks import outline_of, trace_mask
from yolo_data.reading.labels.object_geometry import ObjectGeometry, is_stored_size
from yolo_data.reading.labels.shapes import ImageShapes, Shape, labels_from
from yolo_data.support.imports import is_tensor
from yolo_data.support.wording import counted, quoted

READ_KEYS = (
    *("boxes", "classes", "size", "polygons", "masks", "keypoints"),
    *("iscrowd", "ignore", "difficult"),
)
_UNKNOWN_CLASS = "?"  # As a Shape's name.
_NOT_LABELS = ("image", "pixel_mask", "attention_mask")
_LABEL_WORD = re.compile(
    r"(?:b?box|label|class|categor(?:y|ie)|annotation|ann|object|target|instance|region|shape"
    r"|(?:is)?crowd|ignore|difficult|track)(?:e?s)?"
)


class _ShapeKind(NamedTuple):
    """A kind of shape that users keep under keys that are not read."""

    word: re.Pattern[str]  # Matches a word in such a key.
    read_keys: tuple[str, ...]  # If a record has one of these too, the shapes were converted.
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


class TracedMask(NamedTuple):
    """The outline of a mask. It takes little memory, so a stream's masks are kept in this form."""

    geometry: ObjectGeometry
    wh: tuple[int, ...]


def parse_labels(
    record: Mapping[str, Any],
    objects: Sequence[tuple[Any, list[Any]]],
    class_ids: Mapping[str, int],
    header: Header,
    stated_wh: Sequence[int],
    position: int,
) -> ImageLabels:
    """Apply the rules on boxes to a record's `objects`, as `objects_in` gives them.

    `class_ids` has each id by its digits. `stated_wh` is the record's size, or is empty.
    """
    count, all_classes = len(objects), range(len(class_ids))
    mask_wh = stated_wh if is_stored_size(stated_wh, header) else (header.width, header.height)
    geometries = _geometries_in(record, count, mask_wh, position)
    are_regions = _flags_in(record, ["iscrowd", "ignore"], count, position)
    are_difficult = _flags_in(record, ["difficult"], count, position)
    shapes = []
    for number, (class_id, corners) in enumerate(objects):
        name = str(int(class_id)) if class_id in all_classes else ""
        detail, xywh = f"class {class_id} at {corners}", None
        if values := numbers(corners):
            x0, y0, x1, y1 = values
            xywh = (x0, y0, x1 - x0, y1 - y0)
        if are_regions[number]:
            shapes.append(Shape(name, detail, remark=Kind.IGNORED_REGION, region=xywh))
            continue
        shape = Shape(name or _UNKNOWN_CLASS, detail, xywh, is_difficult=are_difficult[number])
        if geometries:
            geometry = geometries[number]
            digest = ShapeDigest(hash((geometry.outline, *geometry.keypoints)))
            shape = shape._replace(geometry=geometry, digest=digest)
        shapes.append(shape)
    task = "segment" if geometries else ""  # Any task keeps all geometry.
    image_shapes = ImageShapes(stated_wh, shapes)
    return labels_from(f"record {position}", image_shapes, class_ids, header, task)


def objects_in(record: Any, position: int) -> list[tuple[Any, list[Any]]]:
    """Return each object's class and its four corner values, as they were given."""
    boxes, classes = _as_list(record["boxes"]), _as_list(record["classes"])
    if isinstance(boxes, list) and isinstance(classes, list) and len(boxes) == len(classes):
        boxes, classes = list(map(_as_list, boxes)), list(map(_as_list, classes))
        if all(isinstance(box, list) and len(box) == 4 for box in boxes):
            return list(zip(classes, boxes))
    raise DataError(
        f"Record {position} needs four numbers and one class for each box. Its boxes are "
        f"{quoted(boxes)}, and its classes are {quoted(classes)}."
    )


def _flags_in(record: Mapping[str, Any], keys: list[str], count: int, position: int) -> list[bool]:
    """Say of each of `count` boxes whether any of these keys flags it."""
    are_flagged = [False] * count
    for key in keys:
        given = _as_list(record.get(key))
        if not given:
            continue
        flags = numbers(given) if isinstance(given, list) else None
        if flags is None or len(flags) != count:
            raise DataError(
                f"Record {position} has {counted(count, 'box')}, and its {key!r} needs a 0 or a 1 "
                f"for each. It is {quoted(given)}."
            )
        are_flagged = [is_flagged or flag != 0 for is_flagged, flag in zip(are_flagged, flags)]
    return are_flagged


def _geometries_in(
    record: Mapping[str, Any], count: int, mask_wh: Sequence[int], position: int
) -> list[ObjectGeometry]:
    """Return the geometry of each of `count` boxes, or nothing if the record gives none."""
    given = {
        "polygons": _nested_lists(record.get("polygons")),
        "masks": trace_masks(record.get("masks"), position),
        "keypoints": _nested_lists(record.get("keypoints")),
    }
    if all(values is None for values in given.values()):
        return []
    for key, values in given.items():
        if values is not None and not (isinstance(values, list) and len(values) == count):
            raise DataError(
                f"Record {position} has {counted(count, 'box')}, and its {key!r} need one entry "
                f"for each. They are {quoted(record[key])}."
            )
    columns = [values or [None] * count for values in given.values()]
    geometries = []
    for polygons, mask, keypoints in zip(*columns):
        if mask and polygons:
            raise DataError(
                f"A box of record {position} has both polygons and a mask. Give it one."
            )
        if mask and mask.wh != tuple(mask_wh):
            raise DataError(
                f"A mask of record {position} is {mask.wh[0]}x{mask.wh[1]}, and its image is "
                f"{mask_wh[0]}x{mask_wh[1]}. A mask must cover the whole image, as (H, W)."
            )
        outline = mask.geometry if mask else outline_of(polygons)
        geometries.append(outline.with_keypoints(keypoints))
    return geometries


def trace_masks(masks: Any, position: int) -> list[TracedMask | None] | None:
    """Trace the `masks` of a record, of which there is one for each box."""
    if masks is None:
        return None
    if hasattr(masks, "ndim"):
        is_one_per_box = masks.ndim not in (0, 2) or masks.shape[:1] == (0,)
    else:
        is_one_per_box = isinstance(masks, (list, tuple))
    if not is_one_per_box:
        raise DataError(
            f"The masks of record {position} are {_describe(masks)}. They must be an (n, H, W) "
            "array or a list, with one mask for each box."
        )
    return [_trace_mask(mask, position) for mask in masks]


def _trace_mask(mask: Any, position: int) -> TracedMask | None:
    if mask is None or isinstance(mask, TracedMask):
        return mask
    if isinstance(mask, Mapping) and "counts" in mask and np.shape(mask.get("size", ())) == (2,):
        runs = {key: _nested_lists(mask[key]) for key in ("counts", "size")}
        return TracedMask(outline_of(runs), tuple(reversed(runs["size"])))
    pixels = _pixels_of(mask)
    if pixels is None:
        raise DataError(
            f"A mask of record {position} is {_describe(mask)}. It must be an (H, W) array, "
            "tensor or PIL image, COCO's dict of 'counts' and 'size', or None."
        )
    is_object = pixels != 0
    values = pixels[is_object]
    has_one_value = len(values) == 0 or (values.min() == values.max() and values.min() >= 1)
    if not has_one_value:
        raise DataError(
            f"A mask of record {position} has values from {values.min():g} to {values.max():g} "
            "besides 0. Give each box a mask of two values, as in mask > 0.5 or mask == number."
        )
    return TracedMask(trace_mask(is_object), (pixels.shape[1], pixels.shape[0]))


def _pixels_of(mask: Any) -> np.ndarray | None:
    """Return (H, W) numbers, or None if `mask` is not such an array."""
    if is_tensor(mask):
        mask = mask.detach().cpu()
        mask = (mask.float() if mask.is_floating_point() else mask).numpy()
    elif isinstance(mask, list) and all(isinstance(row, list) for row in mask):
        mask = np.array(mask) if len(set(map(len, mask))) == 1 else None
    elif isinstance(mask, Image.Image):
        mask = np.asarray(mask)
    if not isinstance(mask, np.ndarray) or mask.dtype.kind not in "biuf":
        return None
    if mask.ndim == 3 and len(mask) == 1:  # As Mask R-CNN gives them.
        mask = mask[0]
    return mask if mask.ndim == 2 and mask.size else None


def unread_label_keys(record: Mapping[Any, Any], box_count: int, position: int) -> list[str]:
    """Refuse shapes under another name. Return the other keys that look like labels."""
    unread = []
    for key in record:
        if key in READ_KEYS or not _looks_like_labels(key) or _length(record[key]) == 0:
            continue
        kind = _shape_kind(key)
        is_per_box = _length(record[key]) == box_count
        if kind and is_per_box and all(record.get(read) is None for read in kind.read_keys):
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
    words = [word.lower() for word in words_of(key)]
    is_of_the_image = words[-1:] == ["shape"]  # Such as `ori_shape`.
    return not is_of_the_image and bool(_shape_kind(key) or any(map(_LABEL_WORD.fullmatch, words)))


def _shape_kind(key: str) -> _ShapeKind | None:
    for kind in _SHAPE_KINDS:
        if any(kind.word.fullmatch(word.lower()) for word in words_of(key)):
            return kind
    return None


def _length(value: Any) -> int | None:
    """Return the number of entries, 0 for None, and None for a single value such as a text."""
    if value is None:
        return 0
    is_list = isinstance(value, (list, tuple)) or getattr(value, "ndim", 0) > 0
    return len(value) if is_list else None


def _describe(value: Any) -> str:
    return f"of shape {tuple(value.shape)}" if hasattr(value, "shape") else quoted(value)


def _as_list(value: Any) -> Any:
    """Turn an array, a tensor, a tuple or None into a list, and leave any other value."""
    if hasattr(value, "tolist"):
        return value.tolist()
    if value is None:
        return []
    return list(value) if isinstance(value, tuple) else value


def _nested_lists(value: Any) -> Any:
    """Turn arrays, tensors and tuples at any depth into lists."""
    if hasattr(value, "tolist"):
        value = value.tolist()
    return list(map(_nested_lists, value)) if isinstance(value, (list, tuple)) else value
