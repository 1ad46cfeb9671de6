"""Reading the sizes and boxes of records."""

from __future__ import annotations

import copy
import io
import operator
import zlib
from functools import partial
from itertools import starmap
from typing import Any, Iterable, Mapping, NamedTuple, Sequence

import numpy as np

from yolo_data.errors import DataError
from yolo_data.imaging.headers import Header, usual_suffix
from yolo_data.index import Index
from yolo_data.index.notes import Kind, Note
from yolo_data.index.parts import ANY_CLASS
from yolo_data.reading.builder import IndexBuilder, Inspected, inspected, note_on_size
from yolo_data.reading.labels.boxes import ImageLabels
from yolo_data.reading.labels.coordinates import is_stored_size, numbers
from yolo_data.reading.opening import refuse_if_unusable
from yolo_data.reading.records.images import Records, called, encoded, plain, snapshot
from yolo_data.reading.records.other_keys import READ_KEYS, unread_label_keys
from yolo_data.reading.records.shapes import shapes_in, traced_masks
from yolo_data.reading.scan import inspected_file
from yolo_data.storage import files, stores
from yolo_data.storage.files import watching, with_retries
from yolo_data.storage.paths import is_url, public_part
from yolo_data.storage.retries import DEFAULT_SECONDS
from yolo_data.support.imports import is_iterable_dataset
from yolo_data.support.log import verbosity
from yolo_data.support.parallel import map_with_progress
from yolo_data.support.wording import counted, listed, quoted

_UNREAD = (0, 0)  # In place of a version.


class _Image(NamedTuple):
    source: Any
    inspected: Inspected
    length: int
    version: Sequence[int]
    suffix: str = ""


class _Read(NamedTuple):
    image: _Image
    labels: ImageLabels
    unread_keys: Sequence[str]


class _KeptRecord(dict):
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
    names, rows = _checked_names(names), _by_position(records)
    stores.renew_if_reconfigured()
    with verbosity(verbose), watching(DEFAULT_SECONDS):
        read = partial(_read, rows, len(names))
        found = list(map_with_progress(read, range(len(rows)), "Reading", True, unit=" records"))
    kept = {n: each for n, each in enumerate(found) if not isinstance(each, Note)}
    contents = [(image.inspected, labels.boxes) for image, labels, _ in kept.values()]
    folder = f"records-{zlib.crc32(ascii(contents).encode()):08x}"  # It tells two sources apart.

    builder = IndexBuilder(_task_of(each.labels for each in kept.values()))
    sources, stated_sizes = [None] * len(rows), {}
    builder.notes += [each for each in found if isinstance(each, Note)]
    builder.notes += _notes_on_keys(kept.values())
    for position, (image, labels, _) in kept.items():
        is_named = isinstance(image.source, str)
        path = public_part(image.source) if is_named else f"{folder}/{position:08}{image.suffix}"
        builder.add(path, image.inspected, (0, position, image.length), image.version, labels)
        sources[position] = image.source
        if image.version == _UNREAD:
            stated_sizes[position] = image.inspected.header[:2]
    origin = f"{counted(len(rows), 'record')} ({folder})"
    container = Records(sources, stated_sizes)
    index = builder.index("", origin, names, label_places=(origin,), containers=[container])
    refuse_if_unusable(index)
    return index


def _task_of(images: Iterable[ImageLabels]) -> str:
    given = [marked.drawn for labels in images for marked in labels.marked.values()]
    return "pose" if any(drawn.keypoints for drawn in given) else "segment" if given else ""


def _checked_names(names: Any) -> tuple[str, ...]:
    given = names
    if isinstance(names, Mapping):
        names = [names.get(class_id) for class_id in range(len(names))]
    is_list = isinstance(names, (list, tuple, np.ndarray)) and len(names)
    if not is_list or not all(isinstance(name, str) for name in names):
        raise DataError(f"names must be a list of class names, not {quoted(given)}.")
    return tuple(map(str, names))


def _by_position(records: Any) -> Any:
    """A dataset that loads its items is kept as it is, so that its images need not be."""
    is_indexed = hasattr(records, "__getitem__") and hasattr(records, "__len__")
    is_table = hasattr(records, "to_dict") and hasattr(records, "columns")
    if (
        is_table
        or isinstance(records, (str, bytes, Mapping))
        or not (is_indexed or isinstance(records, Iterable))
    ):
        raise DataError(f"records must give one mapping for each image, not {quoted(records)}.")
    is_stream = is_iterable_dataset(records)
    rows = records if is_indexed and not is_stream else list(starmap(_kept, enumerate(records)))
    if not len(rows):
        raise DataError("records is empty.")
    return rows


def _kept(position: int, record: Any) -> dict[str, Any]:
    _check_keys(record, position)
    record = dict(record)
    record["masks"] = traced_masks(record.get("masks"), position)
    kept = _KeptRecord({key: copy.deepcopy(record.get(key)) for key in READ_KEYS})
    kept["image"] = snapshot(record["image"], position)
    kept.unread_keys = unread_label_keys(record, len(_objects_in(record, position)), position)
    return kept


def _read(rows: Any, class_count: int, position: int) -> _Read | Note:
    place = f"record {position}"
    try:
        record = with_retries(place, called, partial(operator.getitem, rows, position), position)
        _check_keys(record, position)
        size = _size_in(record, position)
        image = _image_of(plain(record["image"]), size, position)
    except OSError as error:
        kind = Kind.MISSING_IMAGE if isinstance(error, FileNotFoundError) else Kind.UNREADABLE_IMAGE
        return Note(kind, place, detail=error.strerror or "")
    if isinstance(image, Note):
        return image
    if not (isinstance(rows, (list, tuple)) or isinstance(image.source, str)):
        image = image._replace(source=partial(_image_at, rows, position))
    labels, header = ImageLabels(place), image.inspected.header
    labels.take_stated_size(size or (), header, "its image")
    objects = _objects_in(record, position)
    values_by_key, count = dict(record), len(objects)
    drawn_wh = size if size and is_stored_size(size, header) else header[:2]
    shapes = shapes_in(values_by_key, count, drawn_wh, position)
    are_regions = _flagged(values_by_key, ("iscrowd", "ignore"), count, position)
    are_difficult = _flagged(values_by_key, ("difficult",), count, position)
    described = zip(objects, shapes, are_regions, are_difficult)
    for (class_id, corners), drawn, is_region, is_difficult in described:
        detail, values = f"class {class_id} at {corners}", numbers(corners)
        if is_region:
            labels.note(Kind.IGNORED_REGION, 0, detail)
            if values:
                x0, y0, x1, y1 = values
                region_class = int(class_id) if class_id in range(class_count) else ANY_CLASS
                labels.add_region(region_class, (x0, y0, x1 - x0, y1 - y0), header)
        elif class_id not in range(class_count):
            labels.note(Kind.BAD_CLASS, 0, detail)
        elif values is None:
            labels.note(Kind.NOT_NUMBERS, 0, detail)
        else:
            x0, y0, x1, y1 = values
            xywh, digest = (
                (x0, y0, x1 - x0, y1 - y0),
                [hash((drawn.outline, *drawn.keypoints))] * 2 if drawn else [],
            )
            is_kept = labels.add_pixels(int(class_id), xywh, header, detail, 0, digest)
            if is_kept and drawn:
                labels.mark_last(drawn, 0, detail)
            if is_kept and is_difficult:
                labels.call_last_difficult()
    if isinstance(record, _KeptRecord):
        return _Read(image, labels, record.unread_keys)
    return _Read(image, labels, unread_label_keys(values_by_key, count, position))


def _image_at(rows: Any, position: int) -> Any:
    image = rows[position]["image"]
    return image() if callable(image) else image


def _check_keys(record: Any, position: int) -> None:
    keys = list(map(str, record.keys())) if hasattr(record, "keys") else []
    if not {"image", "boxes", "classes"}.issubset(keys):
        found = f"has {listed(keys, 10)}" if keys else f"is {quoted(record)}"
        raise DataError(
            f"A record needs 'image', 'boxes' and 'classes', and record {position} {found}."
        )


def _size_in(record: Any, position: int) -> tuple[int, int] | None:
    size = dict(record).get("size")
    if size is None:
        return None
    sides = numbers(size)
    if not sides or len(sides) != 2 or not all(side.is_integer() and side > 0 for side in sides):
        raise DataError(
            f"The size of record {position} must be (width, height), not {quoted(size)}."
        )
    return int(sides[0]), int(sides[1])


def _image_of(source: Any, size: tuple[int, int] | None, position: int) -> _Image | Note:
    name = public_part(source) if isinstance(source, str) else f"record {position}"
    if size and (isinstance(source, str) or callable(source)):
        header = Header(*size, orientation=1)
        unread = Inspected(header, -1 - position)  # No other file has a key below 0.
        guessed_length = size[0] * size[1] * (3 if callable(source) else 1)
        return note_on_size(header, name) or _Image(source, unread, guessed_length, _UNREAD)
    if isinstance(source, str) and not is_url(source):
        length, *version = files.stamp_of(source)
        image, suffix = inspected_file(source, length), ""
    else:
        content = encoded(source, position, is_known=False)
        length, version, suffix = len(content), [zlib.crc32(content), 1], usual_suffix(content)
        image = inspected(io.BytesIO(content), length, name)
    return image if isinstance(image, Note) else _Image(source, image, length, version, suffix)


def _objects_in(record: Any, position: int) -> list[tuple[Any, list[Any]]]:
    boxes, classes = (_as_list(record[key]) for key in ("boxes", "classes"))
    if isinstance(boxes, list) and isinstance(classes, list) and len(boxes) == len(classes):
        boxes, classes = list(map(_as_list, boxes)), list(map(_as_list, classes))
        if all(isinstance(box, list) and len(box) == 4 for box in boxes):
            return list(zip(classes, boxes))
    raise DataError(
        f"Record {position} needs four numbers and one class for each box. Its boxes are "
        f"{quoted(boxes)}, and its classes are {quoted(classes)}."
    )


def _flagged(
    record: Mapping[str, Any], keys: tuple[str, ...], count: int, position: int
) -> list[bool]:
    """Say of each box whether any of these keys marks it."""
    are_marked = [False] * count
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
        are_marked = [is_marked or flag != 0 for is_marked, flag in zip(are_marked, flags)]
    return are_marked


def _notes_on_keys(found: Iterable[_Read]) -> list[Note]:
    """Give each key one note, at the first record that has it."""
    notes: dict[str, Note] = {}
    for _, labels, unread_keys in found:
        for key in unread_keys:
            notes.setdefault(key, Note(Kind.UNREAD_KEY, labels.path, detail=quoted(key)))
    return list(notes.values())


def _as_list(value: Any) -> Any:
    if hasattr(value, "tolist"):
        return value.tolist()
    return list(value or ()) if isinstance(value, (tuple, type(None))) else value
