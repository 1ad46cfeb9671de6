"""Collecting images one by one into the flat arrays of an Index."""

from __future__ import annotations

import os
from array import array
from dataclasses import replace
from itertools import chain
from typing import IO, NamedTuple, Sequence

import numpy as np

from yolo_data.errors import DataError
from yolo_data.imaging.headers import Header, read_header
from yolo_data.imaging.jpegs import is_jpeg, is_too_short
from yolo_data.imaging.pillow_formats import MissingPluginError
from yolo_data.index import Index
from yolo_data.index.geometry import Skeleton
from yolo_data.index.image_bytes import KEY_BYTES, content_key
from yolo_data.index.notes import Kind, Note
from yolo_data.index.parts import CocoIds, Part, ScoringMarks
from yolo_data.reading.bands import with_measured_values
from yolo_data.reading.geometry_builder import GeometryBuilder
from yolo_data.reading.labels.boxes import ImageLabels
from yolo_data.storage.containers import Container
from yolo_data.support import limits

_MIN_SIDE = 11


class Inspected(NamedTuple):
    header: Header
    content_key: int


def inspected(file: IO[bytes], size: int, path: str) -> Inspected | Note:
    """Read the start of an open image, and say why if it cannot be used."""
    start = file.read(KEY_BYTES)
    file.seek(0)
    try:
        header = read_header(file)
    except MissingPluginError as error:
        return Note(Kind.MISSING_PACKAGE, path, detail=str(error))
    if header is None:
        return Note(Kind.UNREADABLE_IMAGE, path)
    note = note_on_size(header, path) or _note_on_claim(header, start, size, path)
    return note or Inspected(header, content_key(size, start))


def _note_on_claim(header: Header, start: bytes, size: int, path: str) -> Note | None:
    """A decoder takes all the memory that a header asks for, before it finds the pixels missing."""
    width, height = header[:2]
    decoded_bytes = width * height * header.band_count * (4 if header.is_deep else 1)
    is_short_jpeg = is_jpeg(start) and is_too_short(size, width, height)
    if not is_short_jpeg and decoded_bytes <= max(limits.IMAGE_BYTES, limits.IMAGE_RATIO * size):
        return None
    detail = f"its {size} bytes cannot hold the {width}x{height} pixels that it claims"
    return Note(Kind.UNDECODABLE_IMAGE, path, detail=detail)


def note_on_size(header: Header, path: str) -> Note | None:
    width, height = header[:2]
    if width * height > limits.IMAGE_PIXELS:
        raise DataError(
            f"{path} is {width}x{height}, past {limits.IMAGE_PIXELS} pixels. Split it into "
            "several files."
        )
    is_tiny = min(width, height) < _MIN_SIDE
    return Note(Kind.TINY_IMAGE, path, detail=f"{width}x{height}") if is_tiny else None


class IndexBuilder:
    def __init__(self, task: str) -> None:
        self._shapes = GeometryBuilder(task) if task else None
        self.notes: list[Note] = []
        self._paths: list[str] = []
        self._rows = array("q")  # For each image: its header, key, span, version and box count.
        self._box_values = array("f")
        self._polygon_count = 0
        self._marked_objects, self._regions = array("d"), array("d")  # The rows of ScoringMarks.

    def add(
        self,
        path: str,
        image: Inspected,
        span: Sequence[int],
        version: Sequence[int],
        labels: ImageLabels,
    ) -> None:
        if labels.difficult:
            difficult_boxes = {labels.boxes[place][1:] for place in labels.difficult}
            for place, box in enumerate(labels.boxes):
                if box[1:] in difficult_boxes:
                    self._marked_objects.extend((len(self._paths), *box, place in labels.difficult))
        for region in labels.regions:
            self._regions.extend((len(self._paths), *region))
        self._paths.append(path)
        self._rows.extend((*image.header, image.content_key, *span, *version, len(labels.boxes)))
        self._box_values.fromlist([*chain.from_iterable(labels.boxes)])
        self.notes += [note._replace(image=path) for note in labels.notes]
        self._polygon_count += labels.polygon_count
        if self._shapes:
            self._shapes.add(path, labels)

    def index(
        self,
        root: str,
        origin: str,
        names: tuple[str, ...] | None,
        *,
        class_count: int = 0,
        label_places: tuple[str, ...] = (),
        last_notes: Sequence[Note] = (),
        coco_ids: CocoIds | None = None,
        containers: Sequence[Container] = (),
        skeleton: Skeleton | None = None,
        stated_channels: int = 0,
    ) -> Index:
        """Without `names`, the classes are numbers up to `class_count`, or to the largest seen."""
        columns = np.frombuffer(self._rows, np.int64).reshape(-1, 14).T
        width, height, orientations, _, _, _, is_paged, keys = columns[:8]
        paths = list(map(os.fsencode, self._paths))
        box_rows = np.array(self._box_values, np.float32).reshape(-1, 5)
        class_count = class_count or int(box_rows[:, 0].max(initial=-1)) + 1
        classes = names or tuple(map(str, range(class_count)))
        geometry, on_shapes = self._shapes.geometry(skeleton) if self._shapes else (None, [])
        part = Part.as_read(root, origin, classes, coco_ids, containers)
        marked = np.array(self._marked_objects, np.float64).reshape(-1, 7)
        if marked[:, 6].sum() == len(box_rows):  # A flag on every object is a tool's default.
            marked = marked[:0]
        marks = ScoringMarks(marked, np.array(self._regions, np.float64).reshape(-1, 6))
        index = Index(
            path_bytes=np.frombuffer(bytearray().join(paths), np.uint8),
            path_offsets=np.cumsum([0, *map(len, paths)], dtype=np.int64),
            image_wh=np.column_stack([width, height]),
            orientations=orientations.astype(np.uint8),
            bands=columns[3:6].T.clip(max=255).astype(np.uint8, order="C"),
            content_keys=keys.copy(),
            spans=columns[8:11].T.copy(),
            versions=columns[11:13].T.copy(),
            box_rows=box_rows,
            box_offsets=np.append(0, np.cumsum(columns[13])),
            part_ids=np.zeros(len(paths), np.int64),
            part_rows=np.arange(len(paths)),
            parts=(replace(part, stated_channels=stated_channels, marks=marks),),
            names=classes,
            notes=(),
            polygon_count=self._polygon_count,
            origin=origin,
            label_places=label_places,
            has_names=bool(names),
            geometry=geometry,
        )
        paged = (self._paths[row] for row in np.flatnonzero(is_paged))
        notes = (
            *self.notes,
            *on_shapes,
            *(self._shapes.strays(index) if self._shapes else ()),
            *(Note(Kind.FURTHER_PAGES, path, image=path) for path in paged),
            *last_notes,
        )
        return with_measured_values(replace(index, notes=notes))
