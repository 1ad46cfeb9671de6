"""Named memory that the processes of one user share, and that goes when the last lets go of it.

A segment is a Linux memfd. It lies in no file system, so the size of /dev/shm does not bound it and
a kill leaves nothing behind. A mapping keeps a descriptor open, so others can find the segment
in /proc through any process that maps it, and not only through the one that made it. A file
with a lock would need no such search, but it would outlast a killed job and hold its memory.
"""

from __future__ import annotations

import ctypes
import errno
import fcntl
import mmap
import os
import time
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from typing import Iterator

_LINK_START, _LINK_END = "/memfd:", " (deleted)"
_CLOSE_ON_EXEC = 1  # MFD_CLOEXEC
_BLOCK_BYTES = 512
_LOCK_SECONDS, _LOCK_POLL_SECONDS = 2.0, 0.002


@dataclass(frozen=True)
class Segment:
    name: str
    link: str  # A link of this process, which is valid until `found_segments` ends.
    size: int  # In bytes.
    unfilled: int  # The bytes that it has reserved, and does not take yet.

    def mapped(self) -> mmap.mmap:
        with open(self.link, "r+b", buffering=0) as file:
            return _mapped(file.fileno(), self.size)


def new_segment(name: str, size: int) -> mmap.mmap:
    """Map zeros that take no memory until they are touched. Raises OSError if that fails."""
    # Some builds of Python, such as conda's, lack os.memfd_create where the C library has it.
    create = getattr(ctypes.CDLL(None, use_errno=True), "memfd_create", None)
    if create is None:
        raise OSError(errno.ENOSYS, os.strerror(errno.ENOSYS))
    descriptor = create(name.encode(), _CLOSE_ON_EXEC)
    if descriptor < 0:
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
    with open(descriptor, "r+b", buffering=0) as file:
        file.truncate(size)
        return _mapped(descriptor, size)


@contextmanager
def found_segments(prefix: str) -> Iterator[list[Segment]]:
    """Give this user's segments whose names start with `prefix`, and keep them alive meanwhile.

    Raises OSError where there is no /proc.
    """
    by_inode: dict[int, Segment] = {}
    with ExitStack() as stack:
        for link in _descriptor_links():
            with suppress(OSError):  # The descriptor has been closed.
                if not os.readlink(link).startswith(_LINK_START + prefix):
                    continue
                # Its number may be reused at any time. O_PATH holds a file without opening it.
                held = os.open(link, os.O_PATH)
                stack.callback(os.close, held)
                held_link, stat = f"/proc/self/fd/{held}", os.fstat(held)
                target = os.readlink(held_link)
                if target.startswith(_LINK_START + prefix) and stat.st_uid == os.geteuid():
                    name = target[len(_LINK_START) : -len(_LINK_END)]
                    unfilled = max(stat.st_size - stat.st_blocks * _BLOCK_BYTES, 0)
                    by_inode[stat.st_ino] = Segment(name, held_link, stat.st_size, unfilled)
        yield list(by_inode.values())


@contextmanager
def segments_lock() -> Iterator[None]:
    """Take turns with the processes whose segments can be found. Raises OSError without /proc.

    Then no two make the same segment, or count on the same free memory. The lock is on /proc
    itself, which they all see, so it needs no file of ours. Its holder may have been suspended, so
    after a short wait this goes on without it.
    """
    folder = os.open("/proc", os.O_RDONLY)
    try:
        deadline = time.monotonic() + _LOCK_SECONDS
        while _is_locked_by_another(folder) and time.monotonic() < deadline:
            time.sleep(_LOCK_POLL_SECONDS)
        yield
    finally:
        with suppress(OSError):
            fcntl.flock(folder, fcntl.LOCK_UN)  # A fork would keep it past `close`.
        os.close(folder)


def _is_locked_by_another(descriptor: int) -> bool:
    """Try to take the lock. A sandbox may have no locks at all."""
    try:
        fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except OSError as error:
        return isinstance(error, BlockingIOError)
    return False


def _descriptor_links() -> list[str]:
    links = []
    for process in filter(str.isdecimal, os.listdir("/proc")):
        folder = f"/proc/{process}/fd"
        with suppress(OSError):  # The process has ended.
            if os.stat(folder).st_uid == os.geteuid():
                links += [f"{folder}/{number}" for number in os.listdir(folder)]
    return links


def _mapped(descriptor: int, size: int) -> mmap.mmap:
    mapping = mmap.mmap(descriptor, size)  # It keeps a duplicate of the descriptor.
    with suppress(OSError, AttributeError):  # The kernel or Python was built without huge pages.
        mapping.madvise(mmap.MADV_HUGEPAGE)
    return mapping
