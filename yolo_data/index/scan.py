"""Reading every image header and label of a listing into an Index."""

from __future__ import annotations

import os
from array import array
from itertools import chain
from typing import Sequence

import numpy as np

from yolo_data.errors import DataError
from yolo_data.index.boxes import ImageLabels
from yolo_data.index.contrast import flattened_images
from yolo_data.index.headers import Header, read_header
from yolo_data.index.identical import KEY_BYTES, content_key
from yolo_data.index.notes import Kind, Note
from yolo_data.index.parts import Part
from yolo_data.index.pillow_formats import MissingPluginError
from yolo_data.index.reader import Listing
from yolo_data.index.record import Index
from yolo_data.support import limits
from yolo_data.support.progress import map_with_progress

_MIN_SIDE = 11


def scan(listing: Listing, origin: str, root: str, file_sizes: Sequence[int]) -> Index:
    def read(number: int) -> tuple[Header, int, ImageLabels] | Note:
        found = _usable_header(listing.images[number], file_sizes[number])
        return found if isinstance(found, Note) else (*found, listing.labels_of(number, found[0]))

    kept, keys, box_counts, notes = [], [], [], []
    headers: list[int] = []
    box_values = array("f")
    polygon_count = 0
    results = map_with_progress(read, range(len(listing.images)), "Scanning", holds_gil=True)
    for number, result in enumerate(results):
        if isinstance(result, Note):
            notes.append(result)
            continue
        header, key, labels = result
        kept.append(number)
        headers += header
        keys.append(key)
        box_counts.append(len(labels.boxes))
        box_values.fromlist([*chain.from_iterable(labels.boxes)])
        notes += [note._replace(image=listing.images[number]) for note in labels.notes]
        polygon_count += labels.polygon_count

    images = [listing.images[number] for number in kept]
    table = np.array(headers, np.int64).reshape(-1, len(Header._fields))
    deep, paged = ([images[row] for row in np.flatnonzero(column)] for column in table[:, 3:].T)
    notes += [
        *flattened_images(deep),
        *(Note(Kind.FURTHER_PAGES, path, image=path) for path in paged),
    ]
    paths = list(map(os.fsencode, images))
    box_rows = np.array(box_values, np.float32).reshape(-1, 5)
    class_count = listing.class_count or int(box_rows[:, 0].max(initial=-1)) + 1
    names, ids = listing.names or tuple(map(str, range(class_count))), listing.coco_ids
    if ids:
        ids = ids._replace(image_ids=[ids.image_ids[number] for number in kept])
    return Index(
        path_bytes=np.frombuffer(b"".join(paths), np.uint8),
        path_offsets=np.cumsum([0, *map(len, paths)], dtype=np.int64),
        image_wh=table[:, :2].copy(),
        orientations=table[:, 2].astype(np.uint8),
        content_keys=np.array(keys, np.int64),
        box_rows=box_rows,
        box_offsets=np.cumsum([0, *box_counts], dtype=np.int64),
        part_ids=np.zeros(len(kept), np.int64),
        part_rows=np.arange(len(kept)),
        parts=(Part.as_read(root, origin, names, ids),),
        names=names,
        notes=(*notes, *listing.notes),
        polygon_count=polygon_count,
        origin=origin,
        label_places=listing.label_places,
        has_names=bool(listing.names),
    )


def index_of_images(paths: list[str]) -> Index:
    """Index bare images, in the order given."""
    listing = Listing(paths, lambda number, _: ImageLabels(paths[number]), None, ())
    return scan(listing, "images", "", [0] * len(paths))


def _usable_header(path: str, file_size: int) -> tuple[Header, int] | Note:
    """Return the header and the content key of an image that can be used."""
    try:
        with open(path, "rb", buffering=KEY_BYTES) as file:
            key = content_key(file_size, file.peek())  # type: ignore[attr-defined]
            header = read_header(file)
    except FileNotFoundError:
        return Note(Kind.MISSING_IMAGE, path)
    except OSError as error:
        return Note(Kind.UNREADABLE_IMAGE, path, detail=error.strerror or "")
    except MissingPluginError as error:
        return Note(Kind.MISSING_PACKAGE, path, detail=str(error))
    if header is None:
        return Note(Kind.UNREADABLE_IMAGE, path)
    width, height = header[:2]
    if width * height > limits.IMAGE_PIXELS:
        raise DataError(
            f"{path} is {width}x{height}, past {limits.IMAGE_PIXELS} pixels. Cut it into tiles."
        )
    if min(width, height) < _MIN_SIDE:
        return Note(Kind.TINY_IMAGE, path, detail=f"{width}x{height}")
    return header, key
