"""Writing COCO's captions and images as one Arrow file."""

from __future__ import annotations

import os
import tempfile
from pathlib import Path
from typing import Any, NamedTuple, Sequence

from yolo_data.errors import DataError
from yolo_data.multimodal.captions.images import get_image
from yolo_data.multimodal.captions.tables import VERSION, VERSION_KEY
from yolo_data.multimodal.stores.formats import read_json
from yolo_data.storage.files import read_bytes
from yolo_data.storage.textfiles import StrPath
from yolo_data.support.imports import import_extra
from yolo_data.support.log import progress_bar

_ROWS_AT_A_TIME = 256  # Bounds the memory that writing takes.
_CELL_BYTES = 2**31 - 2  # The most that a binary value in Arrow may have.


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
    _check_place(file, source, folder)
    rows = _rows(source, folder)
    try:
        file.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(".partial", dir=file.parent) as scratch:
            partial = Path(scratch, file.name)
            _write(arrow, rows, split, partial)
            os.replace(partial, file)
    except OSError as error:
        raise DataError(f"Cannot write {file}: {error.strerror or error}.") from None
    return len(rows)


def _check_place(file: Path, source: Path, folder: Path) -> None:
    is_cocos_layout = source.parent.name == "annotations"
    for home in (folder, source.parents[1]) if is_cocos_layout else (folder,):
        if home in file.parents:
            raise DataError(f"{file} is inside the dataset {home}. Name a file outside it.")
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
    content = read_bytes(row.file, _CELL_BYTES)
    try:
        image = get_image(content)
        image.draft("L", (1, 1))  # A JPEG is still read to its end, in a fraction of the time.
        image.load()
    except Exception as error:  # Each of Pillow's formats fails in its own way.
        raise DataError(f"{row.file} (image {row.image_id}) cannot be decoded: {error}.") from None
    return content
