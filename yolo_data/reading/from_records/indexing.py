"""Indexing records: going through the user's source, and inspecting each image."""

from __future__ import annotations

import copy
import io
import operator
import zlib
from functools import partial
from typing import Any, Iterable, Mapping, NamedTuple, Sequence

import numpy as np

from yolo_data.errors import DataError
from yolo_data.imaging.headers import Header, usual_suffix
from yolo_data.index import Index
from yolo_data.index.notes import Kind, Note
from yolo_data.reading.builder import Contents, InspectedImage, Item, Schema, build_index
from yolo_data.reading.from_records.images import (
    Records,
    call_user_code,
    normalise_image,
    read_image,
    snapshot,
)
from yolo_data.reading.from_records.labels import (
    READ_KEYS,
    objects_in,
    parse_labels,
    trace_masks,
    unread_label_keys,
)
from yolo_data.reading.labels.fields import numbers
from yolo_data.reading.labels.image_labels import ImageLabels
from yolo_data.reading.opening import refuse_if_unusable
from yolo_data.reading.scan import check_image_size, inspect_file, inspect_image
from yolo_data.storage import stores
from yolo_data.storage.files import Storage, watching
from yolo_data.storage.paths import is_url, public_part
from yolo_data.storage.retries import DEFAULT_SECONDS
from yolo_data.support.imports import is_iterable_dataset
from yolo_data.support.log import verbosity
from yolo_data.support.parallel import map_with_progress
from yolo_data.support.wording import counted, listed, quoted

_UNREAD = (0, 0)  # The version of an image that has not been read.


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
    record["masks"] = trace_masks(record.get("masks"), position)
    copied = _CopiedRecord({key: copy.deepcopy(record.get(key)) for key in READ_KEYS})
    copied["image"] = snapshot(record["image"], position)
    copied.unread_keys = unread_label_keys(record, len(objects_in(record, position)), position)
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
    objects = objects_in(values, position)
    labels = parse_labels(values, objects, class_ids, image.inspected.header, size or (), position)
    if isinstance(record, _CopiedRecord):
        return _ParsedRecord(image, labels, record.unread_keys)
    return _ParsedRecord(image, labels, unread_label_keys(values, len(objects), position))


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
