"""Reading and writing Arrow tables of encoded images and their captions."""

from __future__ import annotations

import operator
import os
import re
from pathlib import Path
from typing import Any, NamedTuple, Sequence

from yolo_data.errors import DataError
from yolo_data.multimodal.captions.images import get_image
from yolo_data.multimodal.stores.formats import read_json
from yolo_data.storage.drive import refuse_special_file
from yolo_data.storage.files import Storage
from yolo_data.storage.paths import StrPath
from yolo_data.support.atomic import written_atomically
from yolo_data.support.imports import import_extra
from yolo_data.support.log import progress_bar
from yolo_data.support.wording import quoted

VERSION_KEY, VERSION = b"yolo_data.captions.version", b"1"  # Other tools' files have none.
_NUMBER_IN_NAME = re.compile(r"(?:.*_)?([0-9]+)(?:\.[^_]*)?")
_ROWS_AT_A_TIME = 256  # Bounds the memory that writing takes.
_MOST_VALUE_BYTES = 2**31 - 2  # The most that a binary value in Arrow may have.


class Tables:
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
            table = _opened(self._sources[number])
            if (version := (table.schema.metadata or {}).get(VERSION_KEY, VERSION)) != VERSION:
                raise DataError(
                    f"{self.name(number)} has format version {quoted(version.decode('latin-1'))}, "
                    f"and this release of yolo_data reads {VERSION.decode()}. Upgrade yolo_data."
                )
            self._opened[number] = table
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
            groups = [[caption] for caption in captions] if per_caption else [captions]
            for group in groups:
                dicts.append(
                    {"image_id": image_id, "captions": group, "arr_id": number, "cur_id": row}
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


def check_captions(captions: Any, subject: str) -> None:
    is_list = isinstance(captions, (list, tuple))
    if not is_list or not captions or not all(isinstance(text, str) for text in captions):
        raise DataError(f"{subject} needs a list of one or more captions, not {quoted(captions)}.")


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


class _Row(NamedTuple):
    image_id: Any
    file: Path
    captions: list[str]


def write_caption_arrow(
    annotations: StrPath, images: StrPath, out: StrPath, *, split: str = "train"
) -> int:
    """Write a row for each image that has captions, and return how many there are.

    Args:
        annotations: A COCO captions file, such as `captions_val2017.json`.
        images: The folder that its file names start from.
        out: A new file, outside the dataset. It appears only once it is whole.
        split: The value of the column `split`.
    """
    arrow = import_extra("pyarrow", "multimodal")
    source, folder, file = (
        Path(each).expanduser().resolve() for each in (annotations, images, out)
    )
    _check_destination(file, source, folder)
    rows = _rows(source, folder)
    try:
        file.parent.mkdir(parents=True, exist_ok=True)
        with written_atomically(file) as draft:
            _write(arrow, rows, split, draft)
    except OSError as error:
        raise DataError(f"Cannot write {file}: {error.strerror or error}.") from None
    return len(rows)


def _check_destination(file: Path, source: Path, folder: Path) -> None:
    dataset_folders = [folder]
    if source.parent.name == "annotations":  # COCO's layout.
        dataset_folders.append(source.parents[1])
    for dataset_folder in dataset_folders:
        if dataset_folder in file.parents:
            raise DataError(
                f"{file} is inside the dataset {dataset_folder}. Name a file outside it."
            )
    if file.exists():
        raise DataError(f"{file} exists already. Remove it, or name another file.")


def _rows(source: Path, folder: Path) -> list[_Row]:
    document = read_json(source)
    rows: dict[str, _Row] = {}
    try:
        for image in document["images"]:
            row = _Row(image["id"], folder / image["file_name"].replace("\\", "/"), [])
            if rows.setdefault(str(row.image_id), row).file != row.file:
                raise DataError(f"{source}: two images have the id {row.image_id!r}.")
        for number, annotation in enumerate(document["annotations"]):
            image_id, caption = annotation["image_id"], annotation["caption"]
            if str(image_id) not in rows or not isinstance(caption, str):
                raise DataError(
                    f"{source}: annotation {annotation.get('id', number)} needs a listed image "
                    f"and a text, and has the image_id {image_id!r} and the caption {caption!r}."
                )
            rows[str(image_id)].captions.append(caption)
    except (KeyError, TypeError, AttributeError) as error:
        cause = f"{error} is missing" if isinstance(error, KeyError) else error
        raise DataError(f"{source} is not a COCO captions file: {cause}.") from None
    if not document["annotations"]:
        raise DataError(f"{source} has no captions.")
    return [row for row in rows.values() if row.captions]


def _write(arrow: Any, rows: Sequence[_Row], split: str, file: Path) -> None:
    has_numbers = all(isinstance(row.image_id, int) for row in rows)
    types = {
        "image": arrow.binary(),
        "caption": arrow.list_(arrow.string()),
        "image_id": arrow.int64() if has_numbers else arrow.string(),
        "split": arrow.string(),
    }
    schema = arrow.schema(types, metadata={VERSION_KEY: VERSION})
    with arrow.ipc.new_file(str(file), schema) as writer, progress_bar("Writing", len(rows)) as bar:
        for start in range(0, len(rows), _ROWS_AT_A_TIME):
            part = rows[start : start + _ROWS_AT_A_TIME]
            columns = {
                "image": [_checked_bytes(row) for row in part],
                "caption": [row.captions for row in part],
                "image_id": [row.image_id if has_numbers else str(row.image_id) for row in part],
                "split": [split] * len(part),
            }
            writer.write_table(arrow.table(columns, schema))
            bar.update(len(part))


def _checked_bytes(row: _Row) -> bytes:
    content = Storage().read_bytes(row.file, _MOST_VALUE_BYTES)
    try:
        image = get_image(content)
        image.draft("L", (1, 1))  # A JPEG is still read to its end, in a fraction of the time.
        image.load()
    except Exception as error:  # Each of Pillow's formats fails in its own way.
        raise DataError(f"{row.file} (image {row.image_id}) cannot be decoded: {error}.") from None
    return content
