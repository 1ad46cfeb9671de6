"""Arrow tables of encoded images and their captions."""

from __future__ import annotations

import operator
import os
import re
from pathlib import Path
from typing import Any

from yolo_data.errors import DataError
from yolo_data.storage.drive import refuse_special_file
from yolo_data.support.imports import import_extra
from yolo_data.support.wording import quoted

VERSION_KEY, VERSION = b"yolo_data.captions.version", b"1"  # Other tools' files have none.
_NUMBER_IN_NAME = re.compile(r"(?:.*_)?([0-9]+)(?:\.[^_]*)?")


class Tables:  # Pickled datasets hold this name.
    """Tables, or files that each process maps into memory when it first reads them."""

    def __init__(self, arrows: Any, dataset_name: str | None = None) -> None:
        import_extra("pyarrow", "multimodal")
        given = arrows if isinstance(arrows, (list, tuple)) else [arrows]
        if arrows is None or not given:
            raise DataError("arrows is required: a list of Arrow tables or of their files.")
        self._sources = [
            Path(each).expanduser().absolute() if isinstance(each, (str, os.PathLike)) else each
            for each in given
        ]
        self._dataset_name = dataset_name
        self._opened: dict[int, Any] = {}

    def __reduce__(self) -> tuple[Any, ...]:
        return Tables, (self._sources, self._dataset_name)

    def __len__(self) -> int:
        return len(self._sources)

    def name(self, number: int) -> str:
        source = self._sources[number]
        detail = source if isinstance(source, Path) else self._dataset_name
        return f"table {number}" + (f" ({detail})" if detail else "")

    def column(self, number: int, name: str) -> Any:
        if not 0 <= number < len(self):
            raise IndexError(f"arr_id is {number}, and there are {len(self)} tables.")
        if number not in self._opened:
            self._opened[number] = _of_known_version(
                _opened(self._sources[number]), self.name(number)
            )
        table = self._opened[number]
        if name not in table.column_names:
            raise DataError(f"{self.name(number)} has no column {name!r}: {table.column_names}.")
        return table[name]

    def image(self, number: int, row: int) -> bytes:
        column = self.column(number, "image")
        if not 0 <= row < len(column):
            raise IndexError(f"cur_id is {row}, and {self.name(number)} has {len(column)} rows.")
        return column[operator.index(row)].as_py()


def read_caption_dicts(arrows: Any, *, per_caption: bool) -> list[dict[str, Any]]:
    """List the dicts that the mapper takes: one for each caption to train, else for each image."""
    tables, dicts = Tables(arrows), []
    for number in range(len(tables)):
        ids, texts = (tables.column(number, name).to_pylist() for name in ("image_id", "caption"))
        for row, (image_id, captions) in enumerate(zip(ids, texts)):
            check_captions(captions, f"Row {row} of {tables.name(number)}")
            for own in [[caption] for caption in captions] if per_caption else [captions]:
                dicts.append(
                    {"image_id": image_id, "captions": own, "arr_id": number, "cur_id": row}
                )
    for item, image_id in zip(dicts, _numbered([item["image_id"] for item in dicts])):
        item["image_id"] = image_id
    return dicts


def _numbered(ids: list[Any]) -> list[Any]:
    """Turn names such as `COCO_val2014_042.jpg` into numbers, unless two would get the same."""
    numbers = []
    for image_id in ids:
        match = _NUMBER_IN_NAME.fullmatch(image_id) if isinstance(image_id, str) else None
        numbers.append(int(match[1]) if match else image_id)
    return numbers if len(set(numbers)) == len(set(ids)) else ids


def check_captions(captions: Any, place: str) -> None:
    is_list = isinstance(captions, (list, tuple))
    if not is_list or not captions or not all(isinstance(text, str) for text in captions):
        raise DataError(f"{place} needs a list of one or more captions, not {quoted(captions)}.")


def _of_known_version(table: Any, name: str) -> Any:
    if (version := (table.schema.metadata or {}).get(VERSION_KEY, VERSION)) != VERSION:
        raise DataError(
            f"{name} has format version {quoted(version.decode('latin-1'))}, and this release of "
            f"yolo_data reads {VERSION.decode()}. Upgrade yolo_data."
        )
    return table


def _opened(source: Any) -> Any:
    arrow = import_extra("pyarrow", "multimodal")
    if isinstance(source, arrow.Table):
        return source
    if not isinstance(source, Path):
        raise DataError(f"arrows takes Arrow tables or paths, not a {type(source).__name__}.")
    refuse_special_file(str(source))
    try:
        return arrow.ipc.open_file(arrow.memory_map(str(source))).read_all()
    except OSError as error:
        raise DataError(f"Cannot read {source}: {error}") from None
    except arrow.ArrowException:
        raise DataError(
            f"{source} is cut short, or not in Arrow's IPC file format. "
            "If it is a stream, write it again with pyarrow.ipc.new_file."
        ) from None
