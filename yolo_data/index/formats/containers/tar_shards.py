"""WebDataset's shards: a tar that holds `KEY.jpg` with `KEY.txt` or `KEY.json`."""

from __future__ import annotations

import posixpath
import tarfile
from typing import Any, Iterator

from yolo_data.errors import DataError
from yolo_data.index.builder import Inspected, inspected
from yolo_data.index.formats import hugging_face, labelme
from yolo_data.index.formats.containers.contents import Contents, Member
from yolo_data.index.formats.shapes import ImageShapes
from yolo_data.index.layout.folders import is_image_name
from yolo_data.index.layout.pairing import stem_of
from yolo_data.index.notes import Kind, Note
from yolo_data.storage import files
from yolo_data.storage.containers import ByteRanges
from yolo_data.storage.paths import is_url
from yolo_data.storage.range_file import RangeFile
from yolo_data.storage.tars import whole_members
from yolo_data.storage.textfiles import decoded_text, parse_json
from yolo_data.support import limits

_LOCAL_READ = 2**14  # On a drive, skipping the pixels pays. From a store, fewer requests do.


def read_shard(path: str, size: int, box_format: str) -> Contents:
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

    members, stems = [], set(map(stem_of, images))
    for name, (image, offset, length) in images.items():
        place, key = f"{path}/{name}", stem_of(name)
        has_labels = any(key in own for own in labels.values())
        if isinstance(image, Note):
            notes.append(image)
        elif (
            not has_labels and _webdataset_key(name) in stems and "." in posixpath.basename(key)
        ):  # Such as KEY.mask.png.
            notes.append(Note(Kind.UNUSED_IMAGE, place))
        else:
            own = (
                by_key.get(key) or by_key.get(_webdataset_key(name)) for by_key in labels.values()
            )
            members.append(Member(place, image, (0, offset, length), *_labels(box_format, *own)))
    known = stems | set(map(_webdataset_key, images))
    orphans = (own[key][0] for own in labels.values() for key in own if key not in known)
    return Contents(
        members, [ByteRanges(path)], [*notes, *(Note(Kind.NO_IMAGE, o) for o in orphans)]
    )


def _files_in(path: str, size: int) -> Iterator[tuple[str, tarfile.TarInfo, Any]]:
    """Yield each member's name and header, and a file if its bytes lie there in one piece."""
    file: Any
    try:
        with RangeFile(path, size, files.PIECE_BYTES if is_url(path) else _LOCAL_READ) as file:
            tar = tarfile.open(fileobj=file, mode="r:")  # noqa: SIM115
            for info in whole_members(tar):
                name = posixpath.normpath("/" + info.name).lstrip("/")
                if info.isdir() or any(map(files.is_litter, name.split("/"))):
                    continue
                if info.offset_data + info.size > size:
                    raise tarfile.ReadError("it is cut short")
                is_plain = info.isreg() and not info.issparse()
                yield name, info, tar.extractfile(info) if is_plain else None
    except tarfile.TarError as error:
        raise DataError(
            f"{path} is not a whole, uncompressed tar shard: {error}. Replace or remove it."
        ) from None


def _webdataset_key(name: str) -> str:
    """WebDataset ends a key at the first dot. A folder that was only packed has dots in names."""
    folder, base = posixpath.split(name)
    return posixpath.join(folder, stem_of(base.partition(".")[0]))


def _labels(
    box_format: str, rows: tuple[str, bytes] | None, document: tuple[str, bytes] | None
) -> tuple[str, str | ImageShapes | None]:
    """JSON that has boxes comes first, since a `.txt` beside it is then usually a caption."""
    if document:
        place, content = (
            document[0],
            parse_json(decoded_text(document[1], document[0]), document[0]),
        )
        content = {"objects": content} if isinstance(content, list) else content
        if isinstance(content, dict):
            drawn = labelme.shapes_in(content)
            if drawn is None and hugging_face.has_objects(content):
                drawn = hugging_face.shapes_in(content, place, box_format)
            if drawn is not None:
                return place, drawn
    return (rows[0], decoded_text(rows[1], rows[0])) if rows else ("", None)
