"""Indexing records: going through the user's source, and reading each image's header and labels.

A function that takes a record's `position` in its source does so to name the record in errors.
"""

from __future__ import annotations

import copy
import io
import operator
import re
import zlib
from functools import lru_cache, partial
from typing import Any, Iterable, Mapping, NamedTuple, Sequence

import numpy as np
from PIL import Image

from yolo_data.errors import DataError
from yolo_data.imaging.headers import Header, usual_suffix
from yolo_data.index import Index
from yolo_data.index.notes import Kind, Note
from yolo_data.reading.builder import Contents, InspectedImage, Item, Schema, build_index
from yolo_data.reading.discovery.names import words_of
from yolo_data.reading.from_records.images import (
    Records,
    call_user_code,
    normalise_image,
    read_image,
    snapshot,
)
from yolo_data.reading.labels.fields import numbers
from yolo_data.reading.labels.image_labels import ImageLabels, ShapeDigest
from yolo_data.reading.labels.masks import outline_of, trace_mask
from yolo_data.reading.labels.object_geometry import ObjectGeometry, is_stored_size
from yolo_data.reading.labels.shapes import ImageShapes, Shape, labels_from
from yolo_data.reading.opening import refuse_if_unusable
from yolo_data.reading.scan import check_image_size, inspect_file, inspect_image
from yolo_data.storage import stores
from yolo_data.storage.files import Storage, watching
from yolo_data.storage.paths import is_url, public_part
from yolo_data.storage.retries import DEFAULT_SECONDS
from yolo_data.support.imports import is_iterable_dataset, is_tensor
from yolo_data.support.log import verbosity
from yolo_data.support.parallel import map_with_progress
from yolo_data.support.wording import counted, listed, quoted

_UNREAD = (0, 0)  # The version of an image that has not been read.

_READ_KEYS = (
    *("boxes", "classes", "size", "polygons", "masks", "keypoints"),
    *("iscrowd", "ignore", "difficult"),
)
_UNKNOWN_CLASS = "?"  # As a Shape's name.
_NOT_LABELS = ("image", "pixel_mask", "attention_mask")
_LABEL_WORD = re.compile(
    r"(?:b?box|label|class|categor(?:y|ie)|annotation|ann|object|target|instance|region|shape"
    r"|(?:is)?crowd|ignore|difficult|track)(?:e?s)?"
)


class _Image(NamedTuple):
    source: Any  # As `normalise_image` gives it.
    inspected: InspectedImage
    length: int  # In bytes.
    version: Sequence[int]
    suffix: str = ""


class _ParsedRecord(NamedTuple):
    image: _Image
    labels: ImageLabels
    unread_keys: Sequence[str]


class _CopiedRecord(dict):
    """A stream's record, without the values that are not read."""

    unread_keys: Sequence[str] = ()


def from_records(
    records: Iterable[Mapping[str, Any]],
    names: Sequence[str] | Mapping[int, str],
    *,
    verbose: bool = True,
) -> Index:
    """Return an Index of your own source, in the order of its records.

    Args:
        records: Any iterable or map-style dataset of mappings. `image` is a path, a URL, the bytes
            of a file, pixels, or a function that returns one of these. `boxes` holds x0, y0,
            x1, y1 in pixels, and `classes` counts from 0. With `size`, the width and the height, a
            path, a URL or a function is not used before its pixels are needed. `polygons` has
            for each box one (n, 2) polygon or a list of them, and `keypoints` has (K, 3) rows of x,
            y and visibility. Both are in pixels. `masks` has for each box an (H, W) mask of the
            whole image. A box that `iscrowd` or `ignore` marks is left out. One that
            `difficult` marks is trained on, but is not scored.
        names: The names of the classes, in order.
        verbose: Show a progress bar.

    Raises:
        DataError: For a record of the wrong form. A bad box or image gets a note, as in a file.
    """
    names, records = _check_names(names), _as_sequence(records)
    class_ids = {str(class_id): class_id for class_id in range(len(names))}
    stores.renew_if_reconfigured()
    with verbosity(verbose), watching(DEFAULT_SECONDS) as storage:
        read, positions = partial(_read_record, storage, records, class_ids), range(len(records))
        results = list(map_with_progress(read, positions, "Reading", True, unit=" records"))
    index = _index_of(results, names)
    refuse_if_unusable(index)
    return index


def _index_of(results: list[_ParsedRecord | Note], names: tuple[str, ...]) -> Index:
    """`results` has each record, or the note on why its image cannot be used."""
    kept = {position: each for position, each in enumerate(results) if not isinstance(each, Note)}
    # This text tells two sources apart. Paths, and so saved states, need it to stay as it is.
    content = ", ".join(
        f"(Inspected(header={image.inspected.header!a}, "
        f"content_key={image.inspected.content_key}), {labels.boxes!a})"
        for image, labels, _ in kept.values()
    )
    folder = f"records-{zlib.crc32(f'[{content}]'.encode()):08x}"
    items: list[Item | Note] = [each for each in results if isinstance(each, Note)]
    key_notes: dict[str, Note] = {}  # Each unread key gets one, at the first record that has it.
    for _, labels, unread_keys in kept.values():
        for key in unread_keys:
            key_notes.setdefault(key, Note(Kind.UNREAD_KEY, labels.path, detail=quoted(key)))
    items += key_notes.values()
    sources, stated_sizes = [None] * len(results), {}
    for position, (image, labels, _) in kept.items():
        is_named = isinstance(image.source, str)
        path = public_part(image.source) if is_named else f"{folder}/{position:08}{image.suffix}"
        span = (0, position, image.length)
        items.append(Item(path, image.inspected, span, image.version, labels))
        sources[position] = image.source
        if image.version == _UNREAD:
            stated_sizes[position] = image.inspected.header[:2]
    contents = Contents(items, Schema(names), [Records(sources, stated_sizes)])
    origin = f"{counted(len(results), 'record')} ({folder})"
    return build_index(contents, _task_of(kept.values()), "", origin, (origin,), Storage())


def _task_of(records: Iterable[_ParsedRecord]) -> str:
    entries = [entry for record in records for entry in record.labels.geometries.values()]
    if any(entry.geometry.keypoints for entry in entries):
        return "pose"
    return "segment" if entries else ""


def _check_names(names: Any) -> tuple[str, ...]:
    given = names
    if isinstance(names, Mapping):
        names = [names.get(class_id) for class_id in range(len(names))]
    is_list = isinstance(names, (list, tuple, np.ndarray)) and len(names)
    if not is_list or not all(isinstance(name, str) for name in names):
        raise DataError(f"names must be a list of class names, not {quoted(given)}.")
    return tuple(map(str, names))


def _as_sequence(records: Any) -> Any:
    """Copy a stream into a list. A map-style dataset is kept, so that its images need not be."""
    is_indexed = hasattr(records, "__getitem__") and hasattr(records, "__len__")
    is_table = hasattr(records, "to_dict") and hasattr(records, "columns")
    is_one_value = isinstance(records, (str, bytes, Mapping))
    if is_table or is_one_value or not (is_indexed or isinstance(records, Iterable)):
        raise DataError(f"records must give one mapping for each image, not {quoted(records)}.")
    if not is_indexed or is_iterable_dataset(records):
        records = [_copy_record(record, position) for position, record in enumerate(records)]
    if not len(records):
        raise DataError("records is empty.")
    return records


def _copy_record(record: Any, position: int) -> _CopiedRecord:
    _check_keys(record, position)
    record = dict(record)
    record["masks"] = _trace_masks(record.get("masks"), position)
    copied = _CopiedRecord({key: copy.deepcopy(record.get(key)) for key in _READ_KEYS})
    copied["image"] = snapshot(record["image"], position)
    copied.unread_keys = _unread_label_keys(record, len(_objects_in(record, position)), position)
    return copied


def _read_record(
    storage: Storage, records: Any, class_ids: Mapping[str, int], position: int
) -> _ParsedRecord | Note:
    name, get_record = f"record {position}", partial(operator.getitem, records, position)
    try:
        record = storage.retrier.run(name, call_user_code, get_record, position)
        _check_keys(record, position)
        values = dict(record)
        size = _size_in(values, position)
        image = _inspect(storage, normalise_image(values["image"]), size, position)
    except OSError as error:
        kind = Kind.MISSING_IMAGE if isinstance(error, FileNotFoundError) else Kind.UNREADABLE_IMAGE
        return Note(kind, name, detail=error.strerror or "")
    if isinstance(image, Note):
        return image
    if not (isinstance(records, (list, tuple)) or isinstance(image.source, str)):
        image = image._replace(source=partial(_image_at, records, position))
    objects = _objects_in(values, position)
    labels = _parse_labels(values, objects, class_ids, image.inspected.header, size or (), position)
    if isinstance(record, _CopiedRecord):
        return _ParsedRecord(image, labels, record.unread_keys)
    return _ParsedRecord(image, labels, _unread_label_keys(values, len(objects), position))


def _image_at(records: Any, position: int) -> Any:
    image = records[position]["image"]
    return image() if callable(image) else image


def _check_keys(record: Any, position: int) -> None:
    keys = list(map(str, record.keys())) if hasattr(record, "keys") else []
    if not {"image", "boxes", "classes"}.issubset(keys):
        found = f"has {listed(keys, 10)}" if keys else f"is {quoted(record)}"
        raise DataError(
            f"A record needs 'image', 'boxes' and 'classes', and record {position} {found}."
        )


def _size_in(record: Mapping[str, Any], position: int) -> tuple[int, int] | None:
    size = record.get("size")
    if size is None:
        return None
    sides = numbers(size)
    if not sides or len(sides) != 2 or not all(side.is_integer() and side > 0 for side in sides):
        raise DataError(
            f"The size of record {position} must be (width, height), not {quoted(size)}."
        )
    return int(sides[0]), int(sides[1])


def _inspect(
    storage: Storage, source: Any, size: tuple[int, int] | None, position: int
) -> _Image | Note:
    """Read an image's header. With a stated `size`, a path or a function is left untouched."""
    name = public_part(source) if isinstance(source, str) else f"record {position}"
    if size and (isinstance(source, str) or callable(source)):
        header = Header(*size, orientation=1)
        unread = InspectedImage(header, -1 - position)  # No other file has a key below 0.
        guessed_length = size[0] * size[1] * (3 if callable(source) else 1)
        return check_image_size(header, name) or _Image(source, unread, guessed_length, _UNREAD)
    if isinstance(source, str) and not is_url(source):
        length, *version = storage.stamp_of(source)
        image, suffix = inspect_file(storage, source, length), ""
    else:
        content = read_image(storage, source, position, is_known=False)
        length, version, suffix = len(content), [zlib.crc32(content), 1], usual_suffix(content)
        image = inspect_image(io.BytesIO(content), length, name)
    return image if isinstance(image, Note) else _Image(source, image, length, version, suffix)


# A record's labels: its boxes, classes, flags, polygons, masks and keypoints


class _TracedMask(NamedTuple):
    """The outline of a mask. It takes little memory, so a stream's masks are kept in this form."""

    geometry: ObjectGeometry
    wh: tuple[int, ...]


def _parse_labels(
    record: Mapping[str, Any],
    objects: Sequence[tuple[Any, list[Any]]],
    class_ids: Mapping[str, int],
    header: Header,
    stated_wh: Sequence[int],
    position: int,
) -> ImageLabels:
    """Apply the rules on boxes to a record's `objects`, as `_objects_in` gives them.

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


def _objects_in(record: Any, position: int) -> list[tuple[Any, list[Any]]]:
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
        "masks": _trace_masks(record.get("masks"), position),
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


def _trace_masks(masks: Any, position: int) -> list[_TracedMask | None] | None:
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
    return [_trace_record_mask(mask, position) for mask in masks]


def _trace_record_mask(mask: Any, position: int) -> _TracedMask | None:
    if mask is None or isinstance(mask, _TracedMask):
        return mask
    if isinstance(mask, Mapping) and "counts" in mask and np.shape(mask.get("size", ())) == (2,):
        runs = {key: _nested_lists(mask[key]) for key in ("counts", "size")}
        return _TracedMask(outline_of(runs), tuple(reversed(runs["size"])))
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
    return _TracedMask(trace_mask(is_object), (pixels.shape[1], pixels.shape[0]))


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


# Keys that look like labels, and are not read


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


def _unread_label_keys(record: Mapping[Any, Any], box_count: int, position: int) -> list[str]:
    """Refuse shapes under another name. Return the other keys that look like labels."""
    unread = []
    for key in record:
        if key in _READ_KEYS or not _looks_like_labels(key) or _length(record[key]) == 0:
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
