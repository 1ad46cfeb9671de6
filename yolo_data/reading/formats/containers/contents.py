"""What reading one shard or Parquet file gives."""

from __future__ import annotations

from typing import NamedTuple

from yolo_data.index.notes import Note
from yolo_data.reading.builder import Inspected
from yolo_data.reading.formats.shapes import ImageShapes
from yolo_data.storage.containers import Container


class Member(NamedTuple):
    path: str  # The file's own, and then the image's name in it.
    image: Inspected
    span: tuple[int, int, int]  # A place in `containers`, an offset and a length.
    label_path: str
    labels: str | ImageShapes | None  # YOLO rows, shapes, or nothing.


class Contents(NamedTuple):
    members: list[Member]
    containers: list[Container]
    notes: list[Note]
