"""WebDataset's shards: a tar that holds `KEY.jpg` with `KEY.txt` or `KEY.json`."""

from __future__ import annotations

import posixpath
import re
import tarfile
from typing import Any, Collection, Iterator

from yolo_data.errors import DataError
from yolo_data.index.notes import Kind, Note
from yolo_data.reading.builder import Inspected, inspected
from yolo_data.reading.discovery.folders import is_image_name
from yolo_data.reading.discovery.pairing import stem_of
from yolo_data.reading.formats import hugging_face, labelme
from yolo_data.reading.formats.containers.contents import Contents, Member
from yolo_data.reading.formats.shapes import ImageShapes
from yolo_data.reading.formats.yolo.label_rows import LabelRules, parse_labels
from yolo_data.storage import files
from yolo_data.storage.containers import ByteRanges
from yolo_data.storage.drive import is_litter
from yolo_data.storage.paths import is_url
from yolo_data.storage.range_file import RangeFile
from yolo_data.storage.tars import whole_members
from yolo_data.storage.textfiles import decoded_text, parse_json
from yolo_data.support import limits

_LOCAL_READ = 2**14  # On a drive, skipping the pixels pays. From a store, fewer requests do.
_NOT_A_PICTURE = re.compile("mask|seg|depth|label|normal|thumb")


def read_shard(path: str, size: int, box_format: str, task: str) -> Contents:
    images: dict[str, tuple[Inspected | Note, int, int]] = {}
    labels: dict[str, dict[str, tuple[str, bytes]]] = {".txt": {}, ".json": {}}  # By key.
    notes = []
    for name, info, content in _files_in(path, size):
        place, suffix = f"{path}/{name}", posixpath.splitext(name)[1].lower()
        if is_image_name(name):
            if content is None:
                notes.append(Note(Kind.UNREADABLE_IMAGE, place))
                continue
            notes += [Note(Kind.REPEATED_IMAGE, place)] * (name in images)
            images[name] = (inspected(content, info.size, place), info.offset_data, info.size)
        elif suffix in labels and content is not None:
            if info.size > limits.LABEL_FILE_BYTES:
                raise DataError(f"{place} has more than {limits.LABEL_FILE_BYTES} bytes.")
            labels[suffix][stem_of(name)] = (place, content.read())

    members, keys = [], _keys_of(images, {key for own in labels.values() for key in own})
    pictures: dict[str, str] = {}
    for name in sorted(images, key=_unlikeliness):
        pictures.setdefault(keys[name], name)
    for name, (image, offset, length) in images.items():
        place, key = f"{path}/{name}", keys[name]
        if isinstance(image, Note):
            notes.append(image)
        elif name != pictures[key]:
            notes.append(
                Note(Kind.UNUSED_IMAGE, place, detail=f"its key's image is {pictures[key]}")
            )
        else:
            own = (by_key.get(key) or by_key.get(_first_part(name)) for by_key in labels.values())
            members.append(
                Member(place, image, (0, offset, length), *_labels(box_format, task, *own))
            )
    known = {*pictures, *map(_first_part, images)}
    orphans = (own[key][0] for own in labels.values() for key in own if key not in known)
    notes += [Note(Kind.NO_IMAGE, orphan) for orphan in orphans]
    return Contents(members, [ByteRanges(path)], notes)


def _files_in(path: str, size: int) -> Iterator[tuple[str, tarfile.TarInfo, Any]]:
    """Yield each member's name and header, and a file if its bytes lie there in one piece."""
    file: Any
    try:
        with RangeFile(path, size, files.PIECE_BYTES if is_url(path) else _LOCAL_READ) as file:
            tar = tarfile.open(fileobj=file, mode="r:")  # noqa: SIM115
            for info in whole_members(tar):
                name = posixpath.normpath("/" + info.name).lstrip("/")
                if info.isdir() or any(map(is_litter, name.split("/"))):
                    continue
                if info.offset_data + info.size > size:
                    raise tarfile.ReadError("it is cut short")
                is_plain = info.isreg() and not info.issparse()
                yield name, info, tar.extractfile(info) if is_plain else None
    except tarfile.TarError as error:
        raise DataError(
            f"{path} is not a whole, uncompressed tar shard: {error}. Replace or remove it."
        ) from None


def _keys_of(images: Collection[str], labelled: set[str]) -> dict[str, str]:
    """WebDataset ends a key at the first dot. A folder that was only packed has dots in names."""
    known = labelled | set(map(stem_of, images))
    return {
        name: _first_part(name)
        if stem_of(name) not in labelled and _first_part(name) in known
        else stem_of(name)
        for name in images
    }


def _first_part(name: str) -> str:
    folder, base = posixpath.split(name)
    return posixpath.join(folder, stem_of(base.partition(".")[0]))


def _unlikeliness(name: str) -> tuple[bool, int, bool]:
    """Rank the images of one key, of which the others are masks, depth maps or the like."""
    endings = posixpath.basename(name).lower().partition(".")[2]
    return bool(_NOT_A_PICTURE.search(endings)), endings.count("."), endings.endswith("png")


def _labels(
    box_format: str, task: str, rows: tuple[str, bytes] | None, document: tuple[str, bytes] | None
) -> tuple[str, str | ImageShapes | None]:
    """Take the file that has boxes. The other is then a caption or metadata."""
    drawn = _shapes_in(*document, box_format, task) if document else None
    if document and drawn and any(shape.xywh for shape in drawn.shapes):
        return document[0], drawn
    text = decoded_text(rows[1], rows[0]) if rows else ""
    if document and drawn and not parse_labels(text, "", LabelRules()).boxes:
        return document[0], drawn
    return (rows[0], text) if rows else ("", None)


def _shapes_in(place: str, document: bytes, box_format: str, task: str) -> ImageShapes | None:
    content = parse_json(decoded_text(document, place), place)
    content = {"objects": content} if isinstance(content, list) else content
    if not isinstance(content, dict):
        return None
    drawn = labelme.shapes_in(content, task)
    if drawn is None and hugging_face.has_objects(content):
        return hugging_face.shapes_in(content, place, box_format, task)
    return drawn
