"""Things that hold many images. An index gives each image an offset and a length in one."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any, Protocol, Sequence

from yolo_data.storage import files
from yolo_data.storage.parquet import opened_parquet
from yolo_data.storage.retries import damage_error


class Container(Protocol):
    def read(
        self, offsets: Sequence[int], lengths: Sequence[int], storage: files.Storage | None = None
    ) -> list[bytes]:
        """Return some images in one request. `offsets` ascend. See `files` for its errors."""

    def is_fixed(self, offset: int) -> bool:
        """Say whether an image must still have the bytes that it had when it was indexed."""


@dataclass(frozen=True)
class ByteRanges:
    """A file that holds its images as they are: a tar, or Parquet without compression."""

    path: str

    def read(
        self, offsets: Sequence[int], lengths: Sequence[int], storage: files.Storage | None = None
    ) -> list[bytes]:
        first = offsets[0]
        content = (storage or files.ambient()).read(
            self.path, first, offsets[-1] + lengths[-1] - first, is_known=True
        )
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

    def read(
        self, offsets: Sequence[int], lengths: Sequence[int], storage: files.Storage | None = None
    ) -> list[bytes]:
        """A loader keeps the `whole` group between requests instead."""
        return self.images_in(self.whole(storage), offsets)

    def is_fixed(self, offset: int) -> bool:
        return True

    def whole(self, storage: files.Storage | None = None) -> Any:
        with opened_parquet(self.path, self.file_size, storage) as parquet:
            return parquet.images(self.number, self.column)

    @staticmethod
    def images_in(whole: Any, rows: Sequence[int]) -> list[bytes]:
        if rows[-1] >= len(whole):
            raise damage_error("its file has changed since the dataset was scanned")
        return [whole[row].as_py() or b"" for row in rows]
