"""Walking a tar archive to its very end. Left alone, tarfile takes most damage for the end."""

from __future__ import annotations

import gzip
import lzma
import tarfile
import zlib
from typing import Iterator

_CHUNK_BYTES = 2**20
_MOST_PADDING_BYTES = 2**30  # A small compressed file can hold enough zeros to take days.


def whole_members(tar: tarfile.TarFile) -> Iterator[tarfile.TarInfo]:
    """Yield every member of a newly opened archive, and read only forward.

    Raises tarfile.ReadError if the archive is cut short, has a damaged header, or has anything but
    zeros after its end. So trust no member until the walk is over.
    """
    tar.tarinfo = _StrictInfo
    try:
        for member in tar:
            if member.size < 0:  # It would lead tarfile backwards, and round in circles.
                raise tarfile.ReadError(f"its header at byte {member.offset} is damaged")
            yield member
        _check_padding(tar)
    except (EOFError, gzip.BadGzipFile, lzma.LZMAError, zlib.error) as error:
        raise tarfile.ReadError(str(error)) from None


class _StrictInfo(tarfile.TarInfo):
    """Lets only a block of zeros end the walk."""

    __slots__ = ()

    @classmethod
    def fromtarfile(cls, tar: tarfile.TarFile) -> _StrictInfo:
        offset = tar.offset
        try:
            return super().fromtarfile(tar)
        except (tarfile.EmptyHeaderError, tarfile.TruncatedHeaderError):  # type: ignore[attr-defined]
            raise tarfile.ReadError("it is cut short") from None
        except (tarfile.InvalidHeaderError, ValueError):  # type: ignore[attr-defined]
            raise tarfile.ReadError(f"its header at byte {offset} is damaged") from None


def _check_padding(tar: tarfile.TarFile) -> None:
    """Read what follows the first block of zeros. That also makes gzip compare its checksum."""
    padding = 0
    while chunk := tar.fileobj.read(_CHUNK_BYTES):
        padding += len(chunk)
        if chunk.count(0) < len(chunk) or padding > _MOST_PADDING_BYTES:
            raise tarfile.ReadError(
                f"it goes on after its end at byte {tar.offset}, "
                "so a header is damaged or several archives are joined"
            )
    if padding < tarfile.BLOCKSIZE:  # A whole archive ends in two such blocks.
        raise tarfile.ReadError("it is cut short")
