"""WebDataset's shards: a tar that holds `KEY.jpg` with `KEY.txt` or `KEY.json`."""

from __future__ import annotations

import os
import posixpath
import re
import tarfile
from typing import IO, Any, Collection, Dict, Iterator, NamedTuple, Tuple

from yolo_data.errors import DataError
from yolo_data.index.notes import Kind, Note
from yolo_data.reading.builder import InspectedImage
from yolo_data.reading.discovery.manifest import LabelRules
from yolo_data.reading.discovery.names import is_image_name, stem_of
from yolo_data.reading.discovery.view import Survey
from yolo_data.reading.formats.base import Claim, Format, LabelFile, Rank, ReadContext
from yolo_data.reading.formats.containers import (
    ContainerFormat,
    FileMembers,
    Member,
    MemberLabels,
    is_numbered,
)
from yolo_data.reading.formats.yolo import parse_labels
from yolo_data.reading.scan import inspect_image
from yolo_data.storage.containers import ByteRanges, whole_members
from yolo_data.storage.drive import is_litter
from yolo_data.storage.files import PIECE_BYTES, RangeFile, Storage
from yolo_data.storage.paths import is_url
from yolo_data.support import limits

_ROWS = ".txt"
_LabelFiles = Dict[str, Dict[str, Tuple[str, bytes]]]  # A path and bytes, by suffix and then key.
_LOCAL_READ = 2**14  # On a drive, skipping the pixels pays. From a store, fewer requests do.
_NOT_A_PICTURE = re.compile("mask|seg|depth|label|normal|thumb")


class _ImageFile(NamedTuple):
    image: InspectedImage | Note
    offset: int
    length: int


class TarShards(ContainerFormat):
    """A shard's labels may have any format that has a `member_suffix`, or be YOLO rows."""

    name, title = "shards", "tar shards"
    suffixes = (".tar",)

    def recognises(self, path: str, head: str) -> bool:
        return is_numbered(path)

    def claim(self, context: ReadContext, survey: Survey) -> Claim:
        claim = super().claim(context, survey)
        if claim.files or survey.image_folders:
            return claim
        view, compressed = context.view, []
        for folder in filter(view.can_list, survey.folders):
            names = (name for name in view.names_in(folder) if name.endswith((".tar.gz", ".tgz")))
            compressed += [os.path.join(folder, name) for name in filter(is_numbered, names)]
        if not compressed:
            return claim
        reason = (
            f"{min(compressed)} is compressed, and shards are read in place. Run gunzip on them."
        )
        return Claim(self, Rank.UNREADABLE, compressed, reason)

    def read_members(self, context: ReadContext, path: str, size: int) -> FileMembers:
        images: dict[str, _ImageFile] = {}  # By name.
        suffixes = filter(None, [_ROWS, *(format.member_suffix for format in context.formats)])
        label_files: _LabelFiles = {suffix: {} for suffix in suffixes}
        notes = []
        for name, info, file in _files_in(context.storage, path, size):
            member_path, suffix = f"{path}/{name}", posixpath.splitext(name)[1].lower()
            if is_image_name(name):
                if file is None:
                    notes.append(Note(Kind.UNREADABLE_IMAGE, member_path))
                    continue
                if name in images:
                    notes.append(Note(Kind.REPEATED_IMAGE, member_path))
                image = inspect_image(file, info.size, member_path)
                images[name] = _ImageFile(image, info.offset_data, info.size)
            elif suffix in label_files and file is not None:
                if info.size > limits.LABEL_FILE_BYTES:
                    raise DataError(f"{member_path} has more than {limits.LABEL_FILE_BYTES} bytes.")
                label_files[suffix][stem_of(name)] = (member_path, file.read())
        members, pairing_notes = _pair(context, path, images, label_files)
        return FileMembers(members, [ByteRanges(path)], notes + pairing_notes)


def _files_in(
    storage: Storage, path: str, size: int
) -> Iterator[tuple[str, tarfile.TarInfo, IO[bytes] | None]]:
    """Yield each member's name and header, and a file if its bytes lie there in one piece."""
    least_read = PIECE_BYTES if is_url(path) else _LOCAL_READ
    file: Any
    try:
        with RangeFile(path, size, least_read, storage) as file:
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


def _pair(
    context: ReadContext, path: str, images: dict[str, _ImageFile], label_files: _LabelFiles
) -> tuple[list[Member], list[Note]]:
    """Give each key's picture its labels, and note the files that are left over."""
    keys = _keys_of(images, {key for by_key in label_files.values() for key in by_key})
    pictures: dict[str, str] = {}  # The name of the image to use, by key.
    for name in sorted(images, key=_rank_as_picture):
        pictures.setdefault(keys[name], name)
    formats = [format for format in context.formats if format.member_suffix]
    members, notes = [], []
    for name, (image, offset, length) in images.items():
        member_path, key = f"{path}/{name}", keys[name]
        if isinstance(image, Note):
            notes.append(image)
        elif name != pictures[key]:
            detail = f"its key's image is {pictures[key]}"
            notes.append(Note(Kind.UNUSED_IMAGE, member_path, detail=detail))
        else:
            files, short_key = {}, _up_to_first_dot(name)
            for suffix, by_key in label_files.items():
                if found := by_key.get(key) or by_key.get(short_key):
                    files[suffix] = LabelFile(*found)
            label_path, labels = _choose_labels(context, formats, files)
            members.append(Member(member_path, image, (0, offset, length), label_path, labels))
    known = {*pictures, *map(_up_to_first_dot, images)}
    for by_key in label_files.values():
        notes += [Note(Kind.NO_IMAGE, by_key[key][0]) for key in by_key if key not in known]
    return members, notes


def _choose_labels(
    context: ReadContext, formats: list[Format], files: dict[str, LabelFile]
) -> tuple[str, MemberLabels]:
    """Return the path and labels of the file with boxes. Another is a caption or metadata.

    `files` has one image's members by suffix. A text file that no format takes holds YOLO rows.
    """
    rows = files.get(_ROWS)
    for format in formats:
        file = files.get(format.member_suffix)
        if file and (shapes := format.parse_member(context, file)):
            if not rows or file is rows or any(shape.xywh for shape in shapes.shapes):
                return file.path, shapes
            if not parse_labels(rows.text(), "", LabelRules()).boxes:
                return file.path, shapes
            break
    return (rows.path, rows.text()) if rows else ("", None)


def _keys_of(images: Collection[str], labelled: set[str]) -> dict[str, str]:
    """Return the key of each image.

    WebDataset ends a key at the first dot. But a folder that was only packed has dots in its names.
    """
    known = labelled | set(map(stem_of, images))
    keys = {}
    for name in images:
        is_cut_short = stem_of(name) not in labelled and _up_to_first_dot(name) in known
        keys[name] = _up_to_first_dot(name) if is_cut_short else stem_of(name)
    return keys


def _up_to_first_dot(name: str) -> str:
    folder, base = posixpath.split(name)
    return posixpath.join(folder, stem_of(base.partition(".")[0]))


def _rank_as_picture(name: str) -> tuple[bool, int, bool]:
    """Sort first the image of a key that is least like a mask, a depth map or a thumbnail."""
    endings = posixpath.basename(name).lower().partition(".")[2]
    return bool(_NOT_A_PICTURE.search(endings)), endings.count("."), endings.endswith("png")
