"""Hugging Face's Parquet: a row for each image, with `image.bytes` and `objects`."""

from __future__ import annotations

import io
import os
from typing import Any, Iterator

from yolo_data.errors import DataError
from yolo_data.imaging.headers import usual_suffix
from yolo_data.index.notes import Kind, Note
from yolo_data.reading.builder import inspected
from yolo_data.reading.discovery.folders import is_image_name
from yolo_data.reading.formats import hugging_face
from yolo_data.reading.formats.containers.contents import Contents, Member
from yolo_data.reading.formats.shapes import ImageShapes
from yolo_data.storage.containers import ByteRanges, Container, Parquet, RowGroup, opened_parquet
from yolo_data.storage.textfiles import parse_json
from yolo_data.support.wording import listed

_USUAL_COLUMNS = ("image.bytes", "image", "img.bytes")


def read_file(path: str, size: int, box_format: str, task: str) -> Contents:
    members: list[Member] = []
    containers: list[Container] = [ByteRanges(path)]
    notes, first_row = [], 0
    with opened_parquet(path, size) as parquet:
        column = _image_column(parquet, path)
        for group in range(parquet.group_count):
            rows = parquet.rows(group)
            images = [image or b"" for image in parquet.images(group, column).to_pylist()]
            offsets = parquet.offsets_of(images, group, column)
            if offsets is None:
                containers.append(
                    RowGroup(path, size, group, column, parquet.byte_count(group, column))
                )
            for number, (row, content) in enumerate(zip(rows, images)):
                place, stem = f"{path}/{first_row + number}", f"{first_row + number:06}"
                name = f"{place}/{_name_of(row, column) or stem + usual_suffix(content)}"
                image = inspected(io.BytesIO(content), len(content), name)
                if isinstance(image, Note):
                    notes.append(image if content else Note(Kind.MISSING_IMAGE, name))
                    continue
                where = (0, offsets[number]) if offsets else (len(containers) - 1, number)
                drawn = _shapes_of(row, place, box_format, task)
                members.append(Member(name, image, (*where, len(content)), place, drawn))
            first_row += len(rows)
        return Contents(members, containers, notes)


def read_labels(path: str, size: int, box_format: str, task: str) -> list[ImageShapes | None]:
    """Return each row's shapes, without reading any image."""
    with opened_parquet(path, size) as parquet:
        rows = (row for group in range(parquet.group_count) for row in parquet.rows(group))
        return [_shapes_of(row, f"{path}/{n}", box_format, task) for n, row in enumerate(rows)]


def _shapes_of(row: dict[str, Any], place: str, box_format: str, task: str) -> ImageShapes | None:
    is_labelled = "objects" in row or hugging_face.has_objects(row)
    return hugging_face.shapes_in(row, place, box_format, task) if is_labelled else None


def _image_column(parquet: Parquet, path: str) -> str:
    columns = [column for column in parquet.binary_columns() if column.count(".") < 2]
    chosen = [column for column in _USUAL_COLUMNS if column in columns][:1] or columns
    if len(chosen) != 1:
        found = f"could be any of {listed(chosen)}" if chosen else "are not in it"
        raise DataError(
            f"{path} needs a column image.bytes, and its images {found}. For any other table, "
            "give its rows to from_records()."
        )
    return chosen[0]


def _name_of(row: dict[str, Any], column: str) -> str:
    """Take the file's name from `image.path`. It is only a name, and is never opened."""
    holder = row.get(column.partition(".")[0])
    written = holder.get("path") if isinstance(holder, dict) else None
    name = (
        os.path.basename(written.partition("?")[0].replace("\\", "/"))
        if isinstance(written, str)
        else ""
    )
    return name if is_image_name(name) and name.isprintable() else ""


def declared_names(path: str, size: int) -> list[str]:
    """Find the ClassLabel beside `bbox` among the features that the library `datasets` stores."""
    with opened_parquet(path, size) as parquet:
        text = parquet.metadata.get(b"huggingface", b"{}").decode(errors="replace")
    for holder in _dicts_in(parse_json(text, f"The metadata of {path}")):
        for key in hugging_face.CLASS_KEYS if hugging_face.box_key_in(holder) else ():
            for feature in _dicts_in(holder.get(key)):
                if isinstance(feature.get("names"), list):
                    return list(map(str, feature["names"]))
    return []


def _dicts_in(value: Any) -> Iterator[dict[str, Any]]:
    waiting = [value]
    while waiting:
        value = waiting.pop()
        if isinstance(value, dict):
            yield value
            waiting += value.values()
        elif isinstance(value, list):
            waiting += value
