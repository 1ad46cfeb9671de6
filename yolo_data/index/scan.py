"""Reading every image header and label file of a listing into an Index."""

from __future__ import annotations

import os
from array import array
from typing import NamedTuple

import numpy as np

from yolo_data.cores import usable_cores
from yolo_data.index.headers import Header, read_header
from yolo_data.index.label_rows import Labels, parse_labels
from yolo_data.index.layout import Listing
from yolo_data.index.notes import Kind, Note
from yolo_data.index.record import Index
from yolo_data.progress import map_with_progress
from yolo_data.textfiles import read_text

MIN_SIDE = 11
MAX_PIXELS = 2**30  # OpenCV decodes no more.
_MAX_THREADS = 8  # Threads hide a drive's latency. Parsing holds the GIL, so more do not help.


class _Entry(NamedTuple):
    path: str
    header: Header | None  # None if the image is left out.
    labels: Labels


def scan(listing: Listing, origin: str) -> Index:
    def read(i: int) -> _Entry:
        image, label_file = listing.images[i], listing.label_files[i]
        header = _usable_header(image)
        if isinstance(header, Note):
            return _Entry(image, None, Labels([], 0, [header]))
        if label_file is None:
            return _Entry(image, header, Labels([], 0, [Note(Kind.NO_LABEL_FILE, image)]))
        return _Entry(image, header, parse_labels(read_text(label_file), label_file, listing.rules))

    paths, headers, box_counts, notes = [], [], [], []
    box_values = array("f")
    polygon_count = 0
    threads = min(usable_cores(), _MAX_THREADS)
    for entry in map_with_progress(read, range(len(listing.images)), threads, "Scanning"):
        notes += entry.labels.notes
        if entry.header is not None:
            paths.append(os.fsencode(entry.path))
            headers.append(entry.header)
            box_counts.append(len(entry.labels.boxes))
            box_values.extend(value for box in entry.labels.boxes for value in box)
            polygon_count += entry.labels.polygon_count

    header_table = np.array(headers, np.int64).reshape(-1, 3)
    box_rows = np.array(box_values, np.float32).reshape(-1, 5)
    class_count = int(box_rows[:, 0].max(initial=-1)) + 1
    return Index(
        path_bytes=np.frombuffer(b"".join(paths), np.uint8),
        path_offsets=np.cumsum([0, *map(len, paths)], dtype=np.int64),
        image_wh=header_table[:, :2].copy(),
        orientations=header_table[:, 2].astype(np.uint8),
        box_rows=box_rows,
        box_offsets=np.cumsum([0, *box_counts], dtype=np.int64),
        names=listing.rules.names or tuple(map(str, range(class_count))),
        notes=(*notes, *listing.notes),
        polygon_count=polygon_count,
        origin=origin,
        label_folders=listing.label_folders,
        has_names=bool(listing.rules.names),
    )


def _usable_header(path: str) -> Header | Note:
    try:
        with open(path, "rb") as file:
            header = read_header(file)
    except FileNotFoundError:
        return Note(Kind.MISSING_IMAGE, path)
    except OSError as error:
        return Note(Kind.UNREADABLE_IMAGE, path, detail=error.strerror or "")
    if header is None:
        return Note(Kind.UNREADABLE_IMAGE, path)
    if min(header.width, header.height) < MIN_SIDE or header.width * header.height > MAX_PIXELS:
        return Note(Kind.IMAGE_SIZE, path, detail=f"{header.width}x{header.height}")
    return header
