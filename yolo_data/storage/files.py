"""All that the package asks of a drive or a store.

A passing error is tried again, and then raised as StorageError. It never looks like a missing file.
An OSError from here is therefore a lasting fact about one file.
"""

from __future__ import annotations

import errno
import os
import stat

from yolo_data.errors import DataError
from yolo_data.storage import journal, paths, remote
from yolo_data.storage.paths import is_url
from yolo_data.storage.retries import with_retries
from yolo_data.storage.stores import Stamp, store_of
from yolo_data.support.parallel import map_with_progress

MISSING, FILE, FOLDER, LOCKED_FOLDER, OTHER = "missing", "file", "folder", "locked", "other"
NO_STAMP = (-1, 0, 0)
PIECE_BYTES = 2**23  # So that a slow link is not taken for a stuck one, and a retry is cheap.
_FLAGS = os.O_RDONLY | os.O_CLOEXEC
_SPECIAL_FILES = {
    stat.S_IFIFO: "a named pipe",
    stat.S_IFCHR: "a device",
    stat.S_IFBLK: "a device",
    stat.S_IFSOCK: "a socket",
}


def kind_of(path: str) -> str:
    if is_url(path):
        found = remote.entry(path)
        kind = MISSING if found is None else FOLDER if found.is_folder else FILE
    else:
        try:
            kind = MISSING if "\0" in path else with_retries(path, _local_kind, path)
        except (OSError, UnicodeError):
            kind = MISSING
    if record := journal.current():
        record.kinds[path] = kind
    return kind


def exists(path: str) -> bool:
    return kind_of(path) != MISSING


def is_file(path: str) -> bool:
    """A named pipe or a device counts too, so that it is not passed over. Reading it then fails."""
    return kind_of(path) in (FILE, OTHER)


def is_folder(path: str) -> bool:
    return kind_of(path) in (FOLDER, LOCKED_FOLDER)


def can_list(folder: str) -> bool:
    return kind_of(folder) == FOLDER and not (is_url(folder) and remote.is_refused(folder))


def real_path(path: str) -> str:
    return path if is_url(path) else os.path.realpath(path)


def in_working_folder(written: str, home: str) -> list[str]:
    """Return the guess that a path is relative to the working folder, for a local dataset."""
    guesses = [] if is_url(home) else [os.path.abspath(written)]
    if (record := journal.current()) and not os.path.isabs(written):
        record.in_working_folder.update(guesses)
    return guesses


def listing(folder: str) -> tuple[list[str], list[str]]:
    """Return the names of files and of folders, without litter. A missing folder has none."""
    names: tuple[list[str], list[str]] = ([], [])
    try:
        if is_url(folder):
            for name, entry in remote.entries(folder).items():
                if not is_litter(name):
                    names[entry.is_folder].append(name)
        else:
            names = _local_listing(folder)
    except (FileNotFoundError, NotADirectoryError):
        pass
    except PermissionError:
        if not is_url(folder) or remote.may_be_in_dataset(folder):
            kind_of(folder)
            raise
    if record := journal.current():
        record.listings[folder] = journal.summary_of(*names)
    return names


def is_litter(name: str) -> bool:
    """Tell the files and folders that operating systems, editors and archivers leave behind."""
    return name[:1] == "." or name == "__MACOSX"


def stamp_of(path: str) -> Stamp:
    """On a drive it holds the change time too, which catches a copy that keeps its times."""
    if is_url(path):
        return remote.stamp(path) or NO_STAMP
    try:
        found = with_retries(path, os.stat, path)
    except (OSError, UnicodeError):
        return NO_STAMP
    return found.st_size, found.st_mtime_ns, found.st_ctime_ns


def read(path: str, start: int = 0, length: int | None = None, *, is_known: bool = False) -> bytes:
    """Return some bytes of a file, fewer if it ends, or all if `length` is None.

    If a file `is_known` to have been there, and is gone with its whole folder, that is an outage.
    """
    if record := journal.current():
        record.files_read.add(path)
    if length == 0:
        return b""
    try:
        return with_retries(path, _read_known if is_known else _read, path, start, length)
    except PermissionError as error:
        if is_url(path):  # Credentials expire, and must not cost a run its images.
            raise remote.refusal(path, error) from None
        raise


def read_whole(path: str, limit: int) -> bytes:
    """Read a file of at most `limit` bytes. A large one comes from a store piece by piece."""
    if record := journal.current():
        record.files_read.add(path)
    if not is_url(path):
        return with_retries(path, _read_local_file, path, limit)
    pieces = [read(path, 0, PIECE_BYTES)]
    if len(pieces[0]) > limit or len(pieces[0]) == PIECE_BYTES:
        size = _within(limit, stamp_of(path)[0], path)
        if paths.is_http(path):  # It may send only whole files.
            return read(path)
        pieces += [
            read(path, start, PIECE_BYTES) for start in range(PIECE_BYTES, size, PIECE_BYTES)
        ]
    return b"".join(pieces)


def refuse_special_file(path: str) -> None:
    """Call it before a library opens a local path, since a named pipe would block it for ever."""
    try:
        kind = _SPECIAL_FILES.get(stat.S_IFMT(os.stat(path).st_mode))
    except (OSError, ValueError):  # The library then says what is wrong.
        return
    if kind:
        raise DataError(f"{path} is {kind}, and not a file. Name a file in its place.")


def _open_file(path: str) -> tuple[int, int]:
    """Return a descriptor and a size. Anything but a regular file raises a lasting error."""
    try:
        number = os.open(path, _FLAGS | os.O_NONBLOCK | os.O_NOCTTY)  # A named pipe would block.
    except OSError as error:
        if error.errno in (errno.ENXIO, errno.ENODEV, errno.EOPNOTSUPP):  # As a socket gives.
            _require_regular(os.stat(path).st_mode)
        raise
    try:
        status = os.fstat(number)
        _require_regular(status.st_mode)
    except OSError:
        os.close(number)
        raise
    return number, status.st_size


def _require_regular(mode: int) -> None:
    if stat.S_ISDIR(mode):
        raise OSError(errno.EISDIR, os.strerror(errno.EISDIR))
    if not stat.S_ISREG(mode):
        kind = _SPECIAL_FILES.get(stat.S_IFMT(mode), "something else")
        raise OSError(errno.EINVAL, f"it is {kind}, and not a file")


def _read_local_file(path: str, limit: int | None = None) -> bytes:
    number, size = _open_file(path)
    try:
        # One more byte is asked for, so the usual file needs no second call to find its end.
        content = os.read(number, (size if limit is None else _within(limit, size, path)) + 1)
        if len(content) == size:
            return content
        with open(number, "rb", buffering=0, closefd=False) as file:
            return content + file.read()
    finally:
        os.close(number)


def _within(limit: int, size: int, path: str) -> int:
    if size > limit:
        raise DataError(f"{path} has {size} bytes, and such a file may have {limit}.")
    return size


def _read_known(path: str, start: int, length: int | None) -> bytes:
    try:
        return _read(path, start, length)
    except FileNotFoundError:
        folder = paths.split_path(path)[0]
        try:
            store_of(path).entry(folder) if is_url(path) else os.stat(folder)
        except FileNotFoundError:
            if not paths.is_http(path):  # A web server need not show its folders.
                raise OSError(errno.EIO, "its whole folder is missing") from None
        return _read(path, start, length)  # The folder may have come back just now.


def _read(path: str, start: int, length: int | None) -> bytes:
    if is_url(path):
        return store_of(path).read(path, start, length)
    if length is None:
        return _read_local_file(path)
    number, _ = _open_file(path)
    try:
        content = os.pread(number, length, start)
        while len(content) < length and (
            more := os.pread(number, length - len(content), start + len(content))
        ):
            content += more
        return content
    finally:
        os.close(number)


def _local_kind(path: str) -> str:
    mode = os.stat(path).st_mode
    if not stat.S_ISDIR(mode):
        return FILE if stat.S_ISREG(mode) else OTHER
    if os.access(path, os.R_OK):
        return FOLDER
    try:  # `access` also says no when the drive fails.
        os.close(os.open(path, _FLAGS))
    except PermissionError:
        return LOCKED_FOLDER
    return FOLDER


def _local_listing(folder: str) -> tuple[list[str], list[str]]:
    def attempt() -> tuple[list[str], list[str], list[str]]:
        files: list[str] = []
        folders: list[str] = []
        links: list[str] = []
        for entry in os.scandir(folder):
            name = entry.name
            if name[0] == "." or name == "__MACOSX":  # A call of `is_litter` adds a third.
                continue
            if entry.is_file(follow_symlinks=False):
                files.append(name)
            else:
                (folders if entry.is_dir(follow_symlinks=False) else links).append(name)
        return files, folders, links

    def leads_to_folder(name: str) -> bool:
        try:
            return stat.S_ISDIR(with_retries(folder, os.stat, f"{folder}/{name}").st_mode)
        except OSError:
            return False

    files, folders, links = with_retries(folder, attempt)
    for name, leads in zip(links, map_with_progress(leads_to_folder, links, "Listing", True)):
        (folders if leads else files).append(name)
    return files, folders
