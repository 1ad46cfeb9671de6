"""Unpacking an archive that may be hostile. Only files, folders and links that stay inside."""

from __future__ import annotations

import gzip
import lzma
import os
import shutil
import stat
import tarfile
import zipfile
import zlib
from functools import partial
from pathlib import Path, PurePosixPath, PureWindowsPath
from typing import IO, Any, Callable, Iterator, NamedTuple

from yolo_data.errors import DataError
from yolo_data.storage.tars import whole_members
from yolo_data.support import limits
from yolo_data.support.log import progress_bar

# zipfile raises RuntimeError for a password, and for a method of compression that it lacks.
_DAMAGE = (zipfile.BadZipFile, tarfile.TarError, gzip.BadGzipFile, lzma.LZMAError, zlib.error)
_DAMAGE_OR_UNSUPPORTED = (*_DAMAGE, EOFError, RuntimeError)
_LINK_BYTES = 4096
_UTF8_FLAG = 0x800
# A tar starts with its first member's name, so "PK" alone proves nothing.
_ZIP_STARTS = (b"PK\3\4", b"PK\5\6", b"PK\7\x08", b"PK00PK\3\4")


class _Member(NamedTuple):
    name: str
    content: Callable[[], Any] | None = None  # Opens a file.
    link: str | None = None  # Relative to the member's own folder.


def unpack(archive: Path, folder: Path, title: str) -> None:
    room = max(limits.ARCHIVE_RATIO * archive.stat().st_size, limits.ARCHIVE_BYTES)
    links: dict[Path, str] = {}
    try:
        with open(archive, "rb") as stream, progress_bar("Unpacking", None, " files") as bar:
            for count, member in enumerate(_members(stream, room, title), 1):
                if count > limits.ARCHIVE_MEMBERS:
                    raise DataError(f"{title} has more than {limits.ARCHIVE_MEMBERS} members.")
                target = folder / _inner_path(member.name, title)
                (target.parent if member.content or member.link else target).mkdir(
                    parents=True, exist_ok=True
                )
                if member.link:
                    links[target] = (
                        member.link
                    )  # Made last, so that no file is written through one.
                elif member.content:
                    with member.content() as source, open(target, "wb") as file:
                        shutil.copyfileobj(source, file)
                bar.update()
    except _DAMAGE_OR_UNSUPPORTED as error:
        reason = str(error).partition("\n")[0].rstrip(":")
        raise DataError(f"{title} is not a whole zip or tar archive: {reason}.") from None
    for target, link in links.items():
        if os.path.lexists(target):
            raise DataError(
                f"{title} is refused: a member would be written through the link {target.name!r}."
            )
        target.symlink_to(link)
    top = os.path.realpath(folder)
    for target, link in links.items():
        if os.path.isabs(link) or os.path.commonpath([top, os.path.realpath(target)]) != top:
            raise DataError(f"{title} is refused: the link {target.name!r} leaves its folder.")


def _members(stream: IO[bytes], room: int, title: str) -> Iterator[_Member]:
    too_large = DataError(f"{title} is refused: it would unpack to more than {room} bytes.")
    is_zip = stream.read(8).startswith(_ZIP_STARTS)
    stream.seek(0)
    if is_zip:
        with zipfile.ZipFile(stream) as zipped:
            if sum(info.file_size for info in zipped.infolist()) > room:  # zipfile holds to these.
                raise too_large
            for info in zipped.infolist():
                # macOS writes UTF-8 names without saying so, and zipfile takes those for cp437.
                is_marked = info.flag_bits & _UTF8_FLAG or info.filename != info.orig_filename
                name = info.filename if is_marked else os.fsdecode(info.filename.encode("cp437"))
                if stat.S_ISLNK(info.external_attr >> 16) and info.file_size < _LINK_BYTES:
                    yield _Member(name, link=os.fsdecode(zipped.read(info)))
                else:
                    is_folder = info.filename.endswith(("/", "\\"))
                    yield _Member(name, None if is_folder else partial(zipped.open, info))
        return
    with tarfile.open(fileobj=stream) as tar:
        for entry in whole_members(tar):
            room -= entry.size
            if room < 0:
                raise too_large
            if entry.islnk():
                original = _inner_path(entry.linkname, title)
                own_folder = _inner_path(entry.name, title).parent
                yield _Member(entry.name, link=os.path.relpath(original, own_folder))
            elif entry.issym():
                yield _Member(entry.name, link=entry.linkname)
            elif entry.isfile():
                yield _Member(entry.name, partial(tar.extractfile, entry))
            elif entry.isdir():
                yield _Member(entry.name)


def _inner_path(name: str, title: str) -> PurePosixPath:
    path = PurePosixPath(name.replace("\\", "/"))
    if path.is_absolute() or ".." in path.parts or PureWindowsPath(name).is_absolute():
        raise DataError(f"{title} is refused: its member {name!r} would leave its folder.")
    return path
