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
from yolo_data.storage.containers import whole_members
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
    """A file, a link, or with neither field a folder."""

    name: str
    open_file: Callable[[], Any] | None = None
    link: str | None = None  # Relative to the folder that holds the member.


def unpack(archive: Path, folder: Path, title: str) -> None:
    """Unpack into an empty folder, or raise DataError. `title` names the archive in messages."""
    byte_limit = max(limits.ARCHIVE_RATIO * archive.stat().st_size, limits.ARCHIVE_BYTES)
    links: dict[Path, str] = {}
    try:
        with open(archive, "rb") as stream, progress_bar("Unpacking", None, " files") as bar:
            read_members = _zip_members if stream.read(8).startswith(_ZIP_STARTS) else _tar_members
            stream.seek(0)
            for count, member in enumerate(read_members(stream, byte_limit, title), 1):
                if count > limits.ARCHIVE_MEMBERS:
                    raise DataError(f"{title} has more than {limits.ARCHIVE_MEMBERS} members.")
                target = folder / _inner_path(member.name, title)
                target.parent.mkdir(parents=True, exist_ok=True)
                if member.link:
                    links[target] = member.link
                elif member.open_file:
                    with member.open_file() as source, open(target, "wb") as file:
                        shutil.copyfileobj(source, file)
                else:
                    target.mkdir(exist_ok=True)
                bar.update()
    except _DAMAGE_OR_UNSUPPORTED as error:
        reason = str(error).partition("\n")[0].rstrip(":")
        raise DataError(f"{title} is not a whole zip or tar archive: {reason}.") from None
    _make_links(links, folder, title)  # Last, so that no file is written through a link.


def _make_links(links: dict[Path, str], folder: Path, title: str) -> None:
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


def _zip_members(stream: IO[bytes], byte_limit: int, title: str) -> Iterator[_Member]:
    with zipfile.ZipFile(stream) as zipped:
        # zipfile never unpacks more than a member's stated size.
        if sum(info.file_size for info in zipped.infolist()) > byte_limit:
            raise _too_large_error(title, byte_limit)
        for info in zipped.infolist():
            name = _name_of(info)
            if stat.S_ISLNK(info.external_attr >> 16) and info.file_size < _LINK_BYTES:
                yield _Member(name, link=os.fsdecode(zipped.read(info)))
            elif name.endswith(("/", "\\")):
                yield _Member(name)
            else:
                yield _Member(name, partial(zipped.open, info))


def _name_of(info: zipfile.ZipInfo) -> str:
    """macOS writes UTF-8 names without saying so, and zipfile takes those for cp437.

    zipfile's `metadata_encoding` needs Python 3.11, and fails on a name that is not UTF-8.
    """
    states_encoding = info.flag_bits & _UTF8_FLAG or info.filename != info.orig_filename
    return info.filename if states_encoding else os.fsdecode(info.filename.encode("cp437"))


def _tar_members(stream: IO[bytes], byte_limit: int, title: str) -> Iterator[_Member]:
    byte_count = 0
    with tarfile.open(fileobj=stream) as tar:
        for entry in whole_members(tar):
            byte_count += entry.size
            if byte_count > byte_limit:
                raise _too_large_error(title, byte_limit)
            if entry.islnk():
                original = _inner_path(entry.linkname, title)
                link_folder = _inner_path(entry.name, title).parent
                yield _Member(entry.name, link=os.path.relpath(original, link_folder))
            elif entry.issym():
                yield _Member(entry.name, link=entry.linkname)
            elif entry.isfile():
                yield _Member(entry.name, partial(tar.extractfile, entry))
            elif entry.isdir():
                yield _Member(entry.name)


def _too_large_error(title: str, byte_limit: int) -> DataError:
    return DataError(f"{title} is refused: it would unpack to more than {byte_limit} bytes.")


def _inner_path(name: str, title: str) -> PurePosixPath:
    path = PurePosixPath(name.replace("\\", "/"))
    if path.is_absolute() or ".." in path.parts or PureWindowsPath(name).is_absolute():
        raise DataError(f"{title} is refused: its member {name!r} would leave its folder.")
    return path
