"""`Storage`, through which the package asks a drive or a store about its files."""

from __future__ import annotations

import errno
import hashlib
import io
import os
import re
import stat
import threading
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Dict, Iterator, Sequence, Tuple
from xml.etree.ElementTree import Element

from yolo_data.errors import DataError, StorageError
from yolo_data.storage import drive, paths
from yolo_data.storage.drive import FILE, FOLDER, MISSING, OTHER, is_litter
from yolo_data.storage.locks import Hold
from yolo_data.storage.paths import StrPath, is_url
from yolo_data.storage.remote import RemoteListings, refusal_error
from yolo_data.storage.retries import POLL_SECONDS, Retrier, damage_error
from yolo_data.storage.stores import store_of
from yolo_data.storage.stores.protocol import Stamp
from yolo_data.storage.textfiles import decoded_text, parse_xml, parse_yaml
from yolo_data.support import limits
from yolo_data.support.parallel import map_with_progress

UnpackedArchives = Dict[Tuple[str, Path], Hold]  # By address and cache folder.
NO_STAMP = (-1, 0, 0)
# Large files are read in pieces, so a slow link is not taken for a stuck one and a retry is cheap.
PIECE_BYTES = 2**23
_SHELLS_PIPE = re.compile(r"/dev/stdin|(?:/dev|/proc/self)/fd/\d+")


class Storage:
    """Reads local paths and URLs alike. Any thread may use it.

    An error that may pass is tried again, and then raised as StorageError, so it never looks like
    a missing file. An OSError from here is a lasting fact about one file.

    It remembers the listings of stores and the versions of archives, so make a new Storage for each
    open of a dataset. It never remembers the contents of files.
    """

    def __init__(self, retrier: Retrier | None = None) -> None:
        self.retrier = retrier or Retrier()
        self.journal: Journal | None = None
        self.archives: UnpackedArchives = {}  # So that one open sees one version of each.
        self._remote = RemoteListings(self.retrier)

    @contextmanager
    def recording(self, journal: Journal | None) -> Iterator[None]:
        """Write this block's requests and answers into `journal`. None pauses the recording."""
        outer_journal, self.journal = self.journal, journal
        try:
            yield
        finally:
            self.journal = outer_journal

    def reach(self, path: str) -> str:
        """Return a dataset's absolute path, or its URL once the store has let us in."""
        path = paths.dataset_path(path)
        if is_url(path):
            self._remote.reach(path)
        return path

    def kind_of(self, path: str) -> str:
        """Return MISSING, FILE, FOLDER, LOCKED_FOLDER or OTHER."""
        kind = MISSING
        if is_url(path):
            if entry := self._remote.entry(path):
                kind = FOLDER if entry.is_folder else FILE
        elif "\0" not in path:
            try:
                kind = self.retrier.run(path, drive.kind_of, path)
            except (OSError, UnicodeError):
                kind = MISSING
        if self.journal:
            self.journal.kinds[path] = kind
        return kind

    def is_file(self, path: str) -> bool:
        """A named pipe or a device counts too, so that reading it fails and tells the user."""
        return self.kind_of(path) in (FILE, OTHER)

    def can_list(self, folder: str) -> bool:
        if self.kind_of(folder) != FOLDER:
            return False
        return not (is_url(folder) and self._remote.is_refused(folder))

    def in_working_folder(self, written: str, base_folder: str) -> list[str]:
        """Return where a path leads from the working folder, or nothing for a remote dataset."""
        guesses = [] if is_url(base_folder) else [os.path.abspath(written)]
        if self.journal and not os.path.isabs(written):
            self.journal.in_working_folder.update(guesses)
        return guesses

    def listing(self, folder: str) -> tuple[list[str], list[str]]:
        """Return the names of files and of folders, without litter. A missing folder has none."""
        files: list[str] = []
        folders: list[str] = []
        list_folder = self._remote_listing if is_url(folder) else self._local_listing
        try:
            files, folders = list_folder(folder)
        except (FileNotFoundError, NotADirectoryError):
            pass
        except PermissionError:
            if not is_url(folder) or self._remote.may_be_in_dataset(folder):
                self.kind_of(folder)  # The journal must notice when the folder is unlocked.
                raise
        if self.journal:
            self.journal.listings[folder] = summary_of(files, folders)
        return files, folders

    def stamp_of(self, path: str) -> Stamp:
        """Return what changes when a file does, or NO_STAMP for a missing file.

        On a drive, the stamp holds the change time too, which catches a copy that keeps its times.
        """
        if is_url(path):
            return self._remote.stamp(path) or NO_STAMP
        try:
            status = self.retrier.run(path, os.stat, path)
        except (OSError, UnicodeError):
            return NO_STAMP
        return status.st_size, status.st_mtime_ns, status.st_ctime_ns

    def read(
        self, path: str, start: int = 0, length: int | None = None, *, is_known: bool = False
    ) -> bytes:
        """Return some bytes of a file, fewer if it ends, or all if `length` is None.

        If a file `is_known` to have been there, and is gone with its folder, that is an outage.
        """
        if self.journal:
            self.journal.files_read.add(path)
        if length == 0:
            return b""
        try:
            return self.retrier.run(path, _read_known if is_known else _read, path, start, length)
        except PermissionError as error:
            if is_url(path):  # Credentials expire, and must not cost a run its images.
                raise refusal_error(path, error) from None
            raise

    def read_whole(self, path: str, limit: int) -> bytes:
        """Read a file of at most `limit` bytes. A large one comes from a store piece by piece."""
        if self.journal:
            self.journal.files_read.add(path)
        if not is_url(path):
            return self.retrier.run(path, drive.read_whole, path, limit)
        first_piece = self.read(path, 0, PIECE_BYTES)
        if len(first_piece) <= limit and len(first_piece) < PIECE_BYTES:
            return first_piece
        size = self.stamp_of(path)[0]
        if size > limit:
            raise drive.too_large_error(path, size, limit)
        if paths.is_http(path):  # A web server may send only whole files.
            return self.read(path)
        starts = range(PIECE_BYTES, size, PIECE_BYTES)
        return b"".join([first_piece, *(self.read(path, start, PIECE_BYTES) for start in starts)])

    # The methods below raise DataError, and never OSError.

    def read_bytes(self, path: StrPath, limit: int) -> bytes:
        try:
            return self.read_whole(os.fspath(path), limit)
        except OSError as error:
            raise DataError(f"Cannot read {path}: {error.strerror}.") from None

    def read_text(self, path: StrPath, limit: int) -> str:
        return decoded_text(self.read_bytes(path, limit), path)

    def read_text_or_pipe(self, path: StrPath, limit: int) -> str:
        """Also read a pipe that the user's shell has opened, as it does for `--config <(...)`."""
        if not _SHELLS_PIPE.fullmatch(os.fspath(path)):
            return self.read_text(path, limit)
        try:
            with open(path, "rb") as pipe:
                content = pipe.read(limit + 1)
        except OSError as error:
            raise DataError(f"Cannot read {path}: {error.strerror}.") from None
        if len(content) > limit:
            raise DataError(f"{path} gives more than the limit of {limit} bytes.")
        return decoded_text(content, path)

    def head_of(self, path: StrPath, count: int) -> str:
        """Return the start of any file, to tell its kind by. One that cannot be read is empty."""
        try:
            return self.read(os.fspath(path), 0, count).decode("utf-8-sig", "replace")
        except OSError:
            return ""

    def read_xml(self, path: StrPath, limit: int = limits.LABEL_FILE_BYTES) -> Element:
        return parse_xml(self.read_bytes(path, limit), path)

    def read_yaml(self, path: StrPath, limit: int = limits.YAML_BYTES) -> dict[str, Any]:
        return parse_yaml(self.read_text_or_pipe(path, limit), path)

    def _remote_listing(self, folder: str) -> tuple[list[str], list[str]]:
        entries = self._remote.entries(folder)
        names = [name for name in entries if not is_litter(name)]
        return (
            [name for name in names if not entries[name].is_folder],
            [name for name in names if entries[name].is_folder],
        )

    def _local_listing(self, folder: str) -> tuple[list[str], list[str]]:
        def leads_to_folder(name: str) -> bool:
            try:
                return stat.S_ISDIR(self.retrier.run(folder, os.stat, f"{folder}/{name}").st_mode)
            except OSError:
                return False

        files, folders, links = self.retrier.run(folder, drive.names_in, folder)
        are_folders = map_with_progress(leads_to_folder, links, "Listing", holds_gil=True)
        for name, is_folder in zip(links, are_folders):
            if is_folder:
                folders.append(name)
            else:
                files.append(name)
        return files, folders


@contextmanager
def watching(seconds: float) -> Iterator[Storage]:
    """Give a Storage that retries for `seconds`, with a thread that logs any request that hangs."""
    retrier, is_done = Retrier(seconds), threading.Event()

    def watch() -> None:
        while not is_done.wait(POLL_SECONDS):
            retrier.check_overdue()

    watcher = threading.Thread(target=watch, name="yolo_data-watch", daemon=True)
    watcher.start()
    try:
        yield Storage(retrier)
    finally:
        retrier.is_cancelled = True
        is_done.set()
        watcher.join()


@dataclass
class Journal:
    """All that storage was asked while a dataset was opened, with the answers.

    If storage still gives the same answers, opening the dataset again would give the same index.
    """

    kinds: dict[str, str] = field(default_factory=dict)  # What was found at each path.
    listings: dict[str, tuple[int, str]] = field(default_factory=dict)  # See `summary_of`.
    files_read: set[str] = field(default_factory=set)
    in_working_folder: set[str] = field(default_factory=set)  # Guesses that depend on that folder.


def summary_of(files: Sequence[str], folders: Sequence[str]) -> tuple[int, str]:
    """Return the length of a listing, and a digest of its names."""
    names = "\0".join(files) + "/" + "\0".join(folders)
    return len(files) + len(folders), hashlib.sha256(names.encode(errors="replace")).hexdigest()


class RangeFile(io.RawIOBase):
    """A file object over a Storage, for libraries that parse a file by seeking in it.

    Use it in a `with` block, whose end raises any failure that the library has swallowed. Each
    request fetches at least `least_read` bytes.
    """

    def __init__(self, path: str, size: int, least_read: int, storage: Storage) -> None:
        self.name, self._size, self._least_read = path, size, least_read
        self._storage = storage
        self._position = self._buffer_start = 0
        self._buffer = b""
        self._failure: Exception | None = None

    def __exit__(self, *exception: Any) -> None:
        if self._failure:
            raise self._failure from None

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def tell(self) -> int:
        return self._position

    def seek(self, offset: int, whence: int = os.SEEK_SET) -> int:
        if whence == os.SEEK_CUR:
            offset += self._position
        elif whence == os.SEEK_END:
            offset += self._size
        self._position = max(offset, 0)
        return self._position

    def read(self, size: int | None = -1) -> bytes:
        start = self._position
        stop = self._size if size is None or size < 0 else min(start + size, self._size)
        if stop <= start:
            return b""
        if start < self._buffer_start or stop > self._buffer_start + len(self._buffer):
            self._fill_buffer(start, min(max(stop, start + self._least_read), self._size))
        self._position = stop
        return self._buffer[start - self._buffer_start : stop - self._buffer_start]

    def _fill_buffer(self, start: int, stop: int) -> None:
        try:
            content = b"".join(
                self._storage.read(self.name, first, min(stop - first, PIECE_BYTES), is_known=True)
                for first in range(start, stop, PIECE_BYTES)
            )
            if len(content) < stop - start:
                raise damage_error("it has become shorter")
        except (OSError, StorageError) as error:
            self._failure = error
            raise
        self._buffer_start, self._buffer = start, content


def _read(path: str, start: int, length: int | None) -> bytes:
    if is_url(path):
        return store_of(path).read(path, start, length)
    if length is None:
        return drive.read_whole(path)
    return drive.read_range(path, start, length)


def _read_known(path: str, start: int, length: int | None) -> bytes:
    try:
        return _read(path, start, length)
    except FileNotFoundError:
        folder = paths.split_path(path)[0]
        try:
            if is_url(path):
                store_of(path).entry(folder)
            else:
                os.stat(folder)
        except FileNotFoundError:
            if not paths.is_http(path):  # A web server need not show its folders.
                raise OSError(errno.EIO, "its whole folder is missing") from None
        return _read(path, start, length)  # The folder may have come back just now.
