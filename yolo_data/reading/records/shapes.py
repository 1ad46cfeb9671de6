"""The polygons, masks and keypoints of a record."""

from __future__ import annotations

from typing import Any, Mapping, NamedTuple, Sequence

import numpy as np
from PIL import Image

from yolo_data.errors import DataError
from yolo_data.reading.formats.coco.masks import outline_of
from yolo_data.reading.labels.drawn import ObjectGeometry
from yolo_data.reading.labels.tracing import from_mask
from yolo_data.support.imports import is_tensor
from yolo_data.support.wording import counted, quoted


class TracedMask(NamedTuple):
    """It takes little memory, so a stream's masks are kept in this form."""

    drawn: ObjectGeometry
    wh: tuple[int, ...]


def shapes_in(
    record: Mapping[str, Any], count: int, image_wh: Sequence[int], position: int
) -> Sequence[ObjectGeometry | None]:
    """Return the shapes of each of `count` boxes. Masks must have the size `image_wh`."""
    given = {
        "polygons": _nested_lists(record.get("polygons")),
        "masks": traced_masks(record.get("masks"), position),
        "keypoints": _nested_lists(record.get("keypoints")),
    }
    blanks = [None] * count
    if all(values is None for values in given.values()):
        return blanks
    for key, values in given.items():
        if values is not None and not (isinstance(values, list) and len(values) == count):
            raise DataError(
                f"Record {position} has {counted(count, 'box')}, and its {key!r} need one entry "
                f"for each. They are {quoted(record[key])}."
            )
    return [
        _outline(polygons, mask, image_wh, position).with_keypoints(keypoints)
        for polygons, mask, keypoints in zip(*(values or blanks for values in given.values()))
    ]


def traced_masks(masks: Any, position: int) -> list[TracedMask | None] | None:
    if masks is None:
        return None
    if hasattr(masks, "ndim"):
        is_one_per_box = masks.ndim not in (0, 2) or masks.shape[:1] == (0,)
    else:
        is_one_per_box = isinstance(masks, (list, tuple))
    if not is_one_per_box:
        raise DataError(
            f"The masks of record {position} are {_described(masks)}. They must be an (n, H, W) "
            "array or a list, with one mask for each box."
        )
    return [_traced(mask, position) for mask in masks]


def _traced(mask: Any, position: int) -> TracedMask | None:
    if mask is None or isinstance(mask, TracedMask):
        return mask
    if isinstance(mask, Mapping) and "counts" in mask and np.shape(mask.get("size", ())) == (2,):
        runs = {key: _nested_lists(mask[key]) for key in ("counts", "size")}
        return TracedMask(outline_of(runs), tuple(reversed(runs["size"])))
    pixels = _pixels_of(mask)
    if pixels is None:
        raise DataError(
            f"A mask of record {position} is {_described(mask)}. It must be an (H, W) array, "
            "tensor or PIL image, COCO's dict of 'counts' and 'size', or None."
        )
    is_object = pixels != 0
    values = pixels[is_object]
    if len(values) and not values.min() == values.max() >= 1:
        raise DataError(
            f"A mask of record {position} has values from {values.min():g} to {values.max():g} "
            "besides 0. Give each box a mask of two values, as in mask > 0.5 or mask == number."
        )
    return TracedMask(from_mask(is_object), pixels.shape[::-1])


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


def _outline(
    polygons: Any, mask: TracedMask | None, image_wh: Sequence[int], position: int
) -> ObjectGeometry:
    if mask is None:
        return outline_of(polygons)
    if polygons:
        raise DataError(f"A box of record {position} has both polygons and a mask. Give it one.")
    if mask.wh != tuple(image_wh):
        raise DataError(
            f"A mask of record {position} is {mask.wh[0]}x{mask.wh[1]}, and its image is "
            f"{image_wh[0]}x{image_wh[1]}. A mask must cover the whole image, as (H, W)."
        )
    return mask.drawn


def _described(value: Any) -> str:
    return f"of shape {tuple(value.shape)}" if hasattr(value, "shape") else quoted(value)


def _nested_lists(value: Any) -> Any:
    value = value.tolist() if hasattr(value, "tolist") else value
    return list(map(_nested_lists, value)) if isinstance(value, (list, tuple)) else value
