"""The bytes of an index's images, wherever they lie."""

from __future__ import annotations

import zlib
from typing import TYPE_CHECKING, Any, NamedTuple, Sequence, Union

import numpy as np

from yolo_data.index.parts import OWN_FILE
from yolo_data.storage import files
from yolo_data.storage.containers import ByteRanges, Container, RowGroup
from yolo_data.storage.retries import damage_error

if TYPE_CHECKING:
    from yolo_data.index.index import Index

KEY_BYTES = 4096  # The scan has read these anyway, for the header.
Outcome = Union[bytes, OSError]  # An image, or the lasting reason why it cannot be had.
_WIDEST_GAP = 2**16  # Between neighbours in a shard. It costs less than another request.
_KEPT_GROUPS = 2


def content_key(size: int, start: Any) -> int:
    """Join a file's size and a checksum of its first KEY_BYTES."""
    return (size % 2**31) << 32 | zlib.crc32(start[:KEY_BYTES])


class Request(NamedTuple):
    """Images that one read gives."""

    image_ids: list[int]
    byte_count: int


class ImageBytes:
    """Any thread may use it. A failure that may pass is a StorageError, as in `storage.files`."""

    def __init__(self, index: Index) -> None:
        self._index = index
        self.containers = [each for part in index.parts for each in part.containers]
        self._firsts = np.cumsum([0, *(len(part.containers) for part in index.parts)])
        self._groups: tuple[tuple[RowGroup, Any], ...] = ()  # Those that were used last.

    def container_ids(self, image_ids: Any) -> np.ndarray:
        """Return places in `containers`, or OWN_FILE."""
        own, part_ids = self._index.spans[image_ids, 0], self._index.part_ids[image_ids]
        return np.where(own == OWN_FILE, OWN_FILE, own + self._firsts[part_ids])

    def container_of(self, image_id: int) -> Container | None:
        number, part = self._index.spans.item(image_id, 0), self._index.part_ids.item(image_id)
        return None if number == OWN_FILE else self._index.parts[part].containers[number]

    def read(self, image_id: int) -> bytes:
        """Return one image, or raise the lasting OSError."""
        (outcome,) = self.fetch([image_id])
        if isinstance(outcome, OSError):
            raise outcome
        return outcome

    def requests(self, image_ids: np.ndarray) -> list[Request]:
        """Gather distinct images into few requests, in the order in which each is first needed."""
        containers, (offsets, lengths) = (
            self.container_ids(image_ids),
            self._index.spans[image_ids, 1:].T,
        )
        rows = sorted(
            zip(
                *(a.tolist() for a in (containers, offsets, lengths, image_ids)),
                range(len(offsets)),
            )
        )
        groups: list[list[Any]] = []
        for row in rows:
            if groups and self._is_beside(groups[-1], *row[:3]):
                groups[-1].append(row)
            else:
                groups.append([row])
        groups.sort(key=lambda group: min(row[-1] for row in group))
        return [Request([row[3] for row in group], self._cost(group)) for group in groups]

    def fetch(self, image_ids: Sequence[int]) -> list[Outcome]:
        """Read the images of one request, or any of them in the same order."""
        container = self.container_of(image_ids[0])
        try:
            if container is None:
                content = files.read(self._index.path(image_ids[0]), is_known=True)
                return [self._checked(image_ids[0], content)]
            offsets, lengths = self._index.spans[image_ids, 1:].T.tolist()
            if isinstance(container, RowGroup):
                images = container.images_in(self._whole(container, len(offsets)), offsets)
            else:
                images = container.read(offsets, lengths)
        except OSError as error:
            return [error] * len(image_ids)
        return list(map(self._checked, image_ids, images))

    def is_as_scanned(self, image_id: int, image: Any) -> bool:
        """It goes by the content, so a file that was only touched or copied anew is the same."""
        return bool(content_key(len(image), image) == self._index.content_keys.item(image_id))

    def free_memory(self) -> None:
        self._groups = ()

    def _whole(self, group: RowGroup, wanted: int) -> Any:
        """Keep a group of which only a part is wanted, since the next request may want the rest."""
        whole = dict(self._groups).get(group)
        whole = group.whole() if whole is None else whole
        if wanted < len(whole):
            others = [each for each in self._groups if each[0] != group]
            self._groups = (*others, (group, whole))[-_KEPT_GROUPS:]
        return whole

    def _checked(self, image_id: int, image: bytes) -> Outcome:
        """Another image in its place does not go with the boxes that were read for the first."""
        container = self.container_of(image_id)
        if container and not container.is_fixed(self._index.spans.item(image_id, 1)):
            return image
        if self.is_as_scanned(image_id, image):
            return image
        changed = "its shard" if isinstance(container, (ByteRanges, RowGroup)) else "its file"
        return damage_error(f"{changed} has changed since the dataset was scanned")

    def _is_beside(self, group: list[Any], number: int, offset: int, length: int) -> bool:
        (own, first, *_), (_, last, last_length, *_) = group[0], group[-1]
        container = self.containers[number] if own == number != OWN_FILE else None
        if isinstance(container, ByteRanges):
            is_near = offset - last - last_length <= _WIDEST_GAP
            return bool(is_near and offset + length - first <= files.PIECE_BYTES)
        return isinstance(container, RowGroup)

    def _cost(self, group: list[Any]) -> int:
        container = None if group[0][0] == OWN_FILE else self.containers[group[0][0]]
        if isinstance(container, RowGroup):
            return container.byte_count
        return sum(row[2] for row in group)
