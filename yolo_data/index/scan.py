"""Reading every image header and label of a listing into an Index."""

from __future__ import annotations

import os
from array import array
from itertools import chain

import numpy as np

from yolo_data.errors import DataError
from yolo_data.index.boxes import ImageLabels
from yolo_data.index.headers import Header, read_header
from yolo_data.index.notes import Kind, Note
from yolo_data.index.reader import Listing
from yolo_data.index.record import Index
from yolo_data.support import limits
from yolo_data.support.progress import map_with_progress

_MIN_SIDE = 11


def scan(listing: Listing, origin: str) -> Index:
    def read(number: int) -> tuple[Header, ImageLabels] | Note:
        header = _usable_header(listing.images[number])
        return header if isinstance(header, Note) else (header, listing.labels_of(number, header))

    kept, headers, box_counts, notes = [], [], [], []
    box_values = array("f")
    polygon_count = 0
    results = map_with_progress(read, range(len(listing.images)), "Scanning", holds_gil=True)
    for number, result in enumerate(results):
        if isinstance(result, Note):
            notes.append(result)
            continue
        header, labels = result
        kept.append(number)
        headers.append(header)
        box_counts.append(len(labels.boxes))
        box_values.fromlist([*chain.from_iterable(labels.boxes)])
        notes += [note._replace(image=listing.images[number]) for note in labels.notes]
        polygon_count += labels.polygon_count

    paths = [os.fsencode(listing.images[number]) for number in kept]
    header_table = np.array(headers, np.int64).reshape(-1, 3)
    box_rows = np.array(box_values, np.float32).reshape(-1, 5)
    class_count = listing.class_count or int(box_rows[:, 0].max(initial=-1)) + 1
    ids = listing.coco_ids
    return Index(
        path_bytes=np.frombuffer(b"".join(paths), np.uint8),
        path_offsets=np.cumsum([0, *map(len, paths)], dtype=np.int64),
        image_wh=header_table[:, :2].copy(),
        orientations=header_table[:, 2].astype(np.uint8),
        box_rows=box_rows,
        box_offsets=np.cumsum([0, *box_counts], dtype=np.int64),
        names=listing.names or tuple(map(str, range(class_count))),
        notes=(*notes, *listing.notes),
        polygon_count=polygon_count,
        origin=origin,
        label_places=listing.label_places,
        has_names=bool(listing.names),
        coco_ids=ids._replace(image_ids=[ids.image_ids[number] for number in kept])
        if ids
        else None,
    )


def index_of_images(paths: list[str]) -> Index:
    """Index bare images, in the order given."""
    return scan(Listing(paths, lambda number, _: ImageLabels(paths[number]), None, ()), "images")


def _usable_header(path: str) -> Header | Note:
    try:
        with open(path, "rb", buffering=4096) as file:
            header = read_header(file)
    except FileNotFoundError:
        return Note(Kind.MISSING_IMAGE, path)
    except OSError as error:
        return Note(Kind.UNREADABLE_IMAGE, path, detail=error.strerror or "")
    if header is None:
        return Note(Kind.UNREADABLE_IMAGE, path)
    size = f"{header.width}x{header.height}"
    if header.width * header.height > limits.IMAGE_PIXELS:
        raise DataError(f"{path} is {size}, past {limits.IMAGE_PIXELS} pixels. Cut it into tiles.")
    return header if min(header[:2]) >= _MIN_SIDE else Note(Kind.TINY_IMAGE, path, detail=size)
