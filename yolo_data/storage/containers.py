"""Files that hold many images, such as tars and Parquet files.

An index gives each image an offset and a length in its container.
"""

from __future__ import annotations

import gzip
import lzma
import tarfile
import zlib
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, Iterator, Protocol, Sequence

from yolo_data.errors import DataError
from yolo_data.storage.files import RangeFile, Storage
from yolo_data.storage.retries import damage_error
from yolo_data.support.imports import MissingExtraError, import_extra

# Older versions of pyarrow cannot check pages, and most unpickle a type that a file describes.
_OLDEST_VERSION = 15
_LEAST_READ = 2**16
_PREFIX_BYTES = 64
_LENGTH_BYTES = 4  # Parquet writes a value's length before the value.
_MASK_RUNS = "counts"  # pycocotools encodes these as bytes.
_CHUNK_BYTES = 2**20
_MOST_PADDING_BYTES = 2**30  # A small compressed file can hold enough zeros to take days.


class Container(Protocol):
    def read(self, offsets: Sequence[int], lengths: Sequence[int], storage: Storage) -> list[bytes]:
        """Return some images in one request. `offsets` ascend. Errors are those of `Storage`."""

    def is_fixed(self, offset: int) -> bool:
        """Say whether an image must still have the bytes that it had when it was indexed."""


@dataclass(frozen=True)
class ByteRanges:
    """A file that holds its images as they are: a tar, or Parquet without compression."""

    path: str

    def read(self, offsets: Sequence[int], lengths: Sequence[int], storage: Storage) -> list[bytes]:
        first = offsets[0]
        content = storage.read(self.path, first, offsets[-1] + lengths[-1] - first, is_known=True)
        return [content[at - first : at - first + count] for at, count in zip(offsets, lengths)]

    def is_fixed(self, offset: int) -> bool:
        return True


@dataclass(frozen=True)
class RowGroup:
    """A compressed part of a Parquet file, which can only be read whole. An offset is a row."""

    path: str
    file_size: int
    number: int
    column: str
    byte_count: int

    def read(self, offsets: Sequence[int], lengths: Sequence[int], storage: Storage) -> list[bytes]:
        """Read the whole group for these rows. A loader keeps `whole()` between requests."""
        return self.images_in(self.whole(storage), offsets)

    def is_fixed(self, offset: int) -> bool:
        return True

    def whole(self, storage: Storage) -> Any:
        with opened_parquet(self.path, self.file_size, storage) as parquet:
            return parquet.images(self.number, self.column)

    @staticmethod
    def images_in(whole: Any, rows: Sequence[int]) -> list[bytes]:
        if rows[-1] >= len(whole):
            raise damage_error("its file has changed since the dataset was scanned")
        return [whole[row].as_py() or b"" for row in rows]


class Parquet:
    """The parts of a Parquet file, read through pyarrow. See `opened_parquet`."""

    def __init__(self, file: RangeFile) -> None:
        self._file = file
        self._reader = import_extra("pyarrow.parquet", "parquet").ParquetFile(
            file, pre_buffer=False, page_checksum_verification=True
        )
        self.group_count = self._reader.num_row_groups
        self.metadata = self._reader.metadata.metadata or {}
        self._leaves = list(self._reader.schema)

    def binary_columns(self) -> list[str]:
        """Return the dotted paths of the columns that hold one string of bytes in each row."""
        return [
            leaf.path for leaf in self._leaves if _is_binary(leaf) and not leaf.max_repetition_level
        ]

    def rows(self, group: int) -> list[dict[str, Any]]:
        """Return all of a row group's values but the strings of bytes that may be images."""
        leaves = enumerate(self._leaves)
        columns = [
            number for number, leaf in leaves if not _is_binary(leaf) or leaf.name == _MASK_RUNS
        ]
        table = self._reader.reader.read_row_group(group, columns, use_threads=False)
        table.validate(full=True)
        return table.to_pylist() or [{}] * self._reader.metadata.row_group(group).num_rows

    def images(self, group: int, column: str) -> Any:
        """Return a binary column as an Arrow array."""
        table = self._reader.read_row_group(group, [column], use_threads=False)
        return table.flatten().column(0)

    def byte_count(self, group: int, column: str) -> int:
        return int(self._chunk(group, column).total_uncompressed_size)

    def offsets_of(self, images: Sequence[bytes], group: int, column: str) -> list[int] | None:
        """Find images in the file itself, where they lie as they are unless it is compressed."""
        chunk = self._chunk(group, column)
        if chunk.compression != "UNCOMPRESSED":
            return None
        start = chunk.dictionary_page_offset or chunk.data_page_offset
        self._file.seek(start)
        stored = self._file.read(chunk.total_compressed_size)
        offsets, end = [], 0
        for image in images:
            length_and_prefix = len(image).to_bytes(_LENGTH_BYTES, "little") + image[:_PREFIX_BYTES]
            found = stored.find(length_and_prefix, end)
            offset = found + _LENGTH_BYTES
            if image:
                if found < 0 or not stored.startswith(image, offset):
                    return None
                end = offset + len(image)
            offsets.append(start + offset)
        return offsets

    def _chunk(self, group: int, column: str) -> Any:
        number = [leaf.path for leaf in self._leaves].index(column)
        return self._reader.metadata.row_group(group).column(number)


@contextmanager
def opened_parquet(path: str, size: int, storage: Storage) -> Iterator[Parquet]:
    """Whatever pyarrow finds wrong with the file becomes a lasting OSError."""
    arrow = import_extra("pyarrow", "parquet")
    if int(arrow.__version__.partition(".")[0]) < _OLDEST_VERSION:
        raise MissingExtraError(
            f"pyarrow {arrow.__version__} cannot read Parquet files safely. Upgrade it: "
            "pip install 'yolo_data[parquet]'"
        )
    with RangeFile(path, size, _LEAST_READ, storage) as file:
        try:
            yield Parquet(file)
        except DataError:
            raise
        except (arrow.ArrowException, OSError, ValueError, IndexError, OverflowError) as error:
            reason = str(error).partition("\n")[0].rstrip(". ")
            raise damage_error(f"it is not a whole Parquet file ({reason})") from None


def _is_binary(leaf: Any) -> bool:
    return bool(leaf.physical_type == "BYTE_ARRAY" and leaf.logical_type.type == "NONE")


def whole_members(tar: tarfile.TarFile) -> Iterator[tarfile.TarInfo]:
    """Yield every member of a newly opened tar, and read only forward.

    Left alone, tarfile takes most damage for the end. This raises tarfile.ReadError if the tar is
    cut short, has a damaged header, or has anything but zeros after its end. So trust no member
    until the walk is over.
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
