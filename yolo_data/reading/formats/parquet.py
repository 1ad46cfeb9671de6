"""Hugging Face's Parquet: a row for each image, with `image.bytes` and `objects`."""

from __future__ import annotations

import io
import os
from typing import Any, Iterator

from yolo_data.errors import DataError
from yolo_data.imaging.headers import usual_suffix
from yolo_data.index.notes import Kind, Note
from yolo_data.reading.discovery.names import is_image_name
from yolo_data.reading.discovery.view import Survey
from yolo_data.reading.formats import hugging_face
from yolo_data.reading.formats.base import Claim, Rank, ReadContext
from yolo_data.reading.formats.containers import ContainerFormat, FileMembers, Member, MemberLabels
from yolo_data.reading.scan import inspect_image
from yolo_data.storage.containers import ByteRanges, Container, Parquet, RowGroup, opened_parquet
from yolo_data.storage.textfiles import parse_json
from yolo_data.support.wording import listed

_USUAL_COLUMNS = ("image.bytes", "image", "img.bytes")


class ParquetFiles(ContainerFormat):
    name, title = "parquet", "Parquet"
    suffixes = (".parquet",)
    declares_names = True

    def claim(self, context: ReadContext, survey: Survey) -> Claim:
        claim = super().claim(context, survey)
        if claim.rank is Rank.NUMBERED_CONTAINERS:
            tars = {path.rpartition(".")[0] for path in survey.files_with((".tar",))}
            if all(path.rpartition(".")[0] in tars for path in claim.files):
                reason = "Each table lies beside a shard of its name, as img2dataset leaves them."
                return claim._replace(rank=Rank.ON_REQUEST, reason=reason)
        return claim

    def read_members(self, context: ReadContext, path: str, size: int) -> FileMembers:
        containers: list[Container] = [ByteRanges(path)]
        members, notes, first_row = [], [], 0
        with opened_parquet(path, size, context.storage) as parquet:
            column = _image_column(parquet, path)
            for group in range(parquet.group_count):
                rows = parquet.rows(group)
                images = [image or b"" for image in parquet.images(group, column).to_pylist()]
                offsets = parquet.offsets_of(images, group, column)
                if offsets is None:  # The group is compressed, so it is a container by itself.
                    byte_count = parquet.byte_count(group, column)
                    containers.append(RowGroup(path, size, group, column, byte_count))
                for number, (row, content) in enumerate(zip(rows, images)):
                    row_id = first_row + number
                    row_path = f"{path}/{row_id}"
                    name = _file_name(row, column) or f"{row_id:06}{usual_suffix(content)}"
                    image_path = f"{row_path}/{name}"
                    image = inspect_image(io.BytesIO(content), len(content), image_path)
                    if isinstance(image, Note):
                        notes.append(image if content else Note(Kind.MISSING_IMAGE, image_path))
                        continue
                    if offsets:
                        span = (0, offsets[number], len(content))
                    else:
                        span = (len(containers) - 1, number, len(content))
                    labels = _parse_row(context, row, row_path)
                    members.append(Member(image_path, image, span, row_path, labels))
                first_row += len(rows)
        return FileMembers(members, containers, notes)

    def read_labels(self, context: ReadContext, path: str, size: int) -> list[MemberLabels]:
        with opened_parquet(path, size, context.storage) as parquet:
            rows = (row for group in range(parquet.group_count) for row in parquet.rows(group))
            return [_parse_row(context, row, f"{path}/{number}") for number, row in enumerate(rows)]

    def declared_names(self, context: ReadContext, path: str, size: int) -> tuple[str, ...]:
        """Find the ClassLabel beside `bbox` among the features that `datasets` has stored."""
        with opened_parquet(path, size, context.storage) as parquet:
            text = parquet.metadata.get(b"huggingface", b"{}").decode(errors="replace")
        holders = _dicts_in(parse_json(text, f"The metadata of {path}"))
        for holder in filter(hugging_face.box_key_in, holders):
            for key in hugging_face.CLASS_KEYS:
                for feature in _dicts_in(holder.get(key)):
                    if isinstance(feature.get("names"), list):
                        return tuple(map(str, feature["names"]))
        return ()


def _parse_row(context: ReadContext, row: dict[str, Any], row_path: str) -> MemberLabels:
    if "objects" in row or hugging_face.has_objects(row):
        return hugging_face.shapes_in(row, row_path, context.settings.box_format, context.task)
    return None


def _image_column(parquet: Parquet, path: str) -> str:
    columns = [column for column in parquet.binary_columns() if column.count(".") < 2]
    for column in _USUAL_COLUMNS:
        if column in columns:
            return column
    if len(columns) == 1:
        return columns[0]
    found = f"could be any of {listed(columns)}" if columns else "are not in it"
    raise DataError(
        f"{path} needs a column image.bytes, and its images {found}. For any other table, "
        "give its rows to from_records()."
    )


def _file_name(row: dict[str, Any], column: str) -> str:
    """Take an image's name from `image.path`, if it has one. That path is never opened."""
    holder = row.get(column.partition(".")[0])
    written = holder.get("path") if isinstance(holder, dict) else None
    if not isinstance(written, str):
        return ""
    name = os.path.basename(written.partition("?")[0].replace("\\", "/"))
    return name if is_image_name(name) and name.isprintable() else ""


def _dicts_in(value: Any) -> Iterator[dict[str, Any]]:
    """Yield the dicts at any depth of some JSON."""
    waiting = [value]
    while waiting:
        value = waiting.pop()
        if isinstance(value, dict):
            yield value
            waiting += value.values()
        elif isinstance(value, list):
            waiting += value
