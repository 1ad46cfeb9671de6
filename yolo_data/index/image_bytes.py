"""The bytes of an index's images, from loose files, shards, Parquet or records."""

from __future__ import annotations

import zlib
from typing import Any, NamedTuple, Sequence, Union

import numpy as np

from yolo_data.index.arrays import IndexArrays
from yolo_data.index.parts import LOOSE_FILE
from yolo_data.storage.containers import ByteRanges, Container, RowGroup
from yolo_data.storage.files import PIECE_BYTES, Storage
from yolo_data.storage.retries import damage_error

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


class _Span(NamedTuple):
    """Where an image's bytes lie. Sorting these puts the neighbours in a container together."""

    container_id: int
    offset: int
    length: int
    image_id: int
    turn: int  # The image's position among those that were asked for.


class ImageBytes:
    """Reads images, from any thread. A failure that may pass is raised as a StorageError."""

    def __init__(self, index: IndexArrays, storage: Storage | None = None) -> None:
        self._index = index
        self._storage = storage or Storage()
        self.containers = [container for part in index.parts for container in part.containers]
        self._first_containers = np.cumsum([0, *(len(part.containers) for part in index.parts)])
        self._recent_groups: tuple[tuple[RowGroup, Any], ...] = ()  # With their decoded rows.

    def container_ids(self, image_ids: Any) -> np.ndarray:
        """Return positions in `containers`, or LOOSE_FILE."""
        in_part, part_ids = self._index.spans[image_ids, 0], self._index.part_ids[image_ids]
        in_index = in_part + self._first_containers[part_ids]
        return np.where(in_part == LOOSE_FILE, LOOSE_FILE, in_index)

    def container_of(self, image_id: int) -> Container | None:
        number, part = self._index.spans.item(image_id, 0), self._index.part_ids.item(image_id)
        return None if number == LOOSE_FILE else self._index.parts[part].containers[number]

    def read(self, image_id: int) -> bytes:
        """Return one image, or raise the lasting OSError."""
        (outcome,) = self.fetch([image_id])
        if isinstance(outcome, OSError):
            raise outcome
        return outcome

    def requests(self, image_ids: np.ndarray) -> list[Request]:
        """Gather distinct images into few requests, in the order in which each is first needed."""
        offsets, lengths = self._index.spans[image_ids, 1:].T.tolist()
        container_ids, turns = self.container_ids(image_ids).tolist(), range(len(image_ids))
        gathered: list[list[_Span]] = []
        for span in sorted(map(_Span, container_ids, offsets, lengths, image_ids.tolist(), turns)):
            if gathered and self._can_join(gathered[-1], span):
                gathered[-1].append(span)
            else:
                gathered.append([span])
        gathered.sort(key=lambda spans: min(span.turn for span in spans))
        return list(map(self._request_for, gathered))

    def fetch(self, image_ids: Sequence[int], storage: Storage | None = None) -> list[Outcome]:
        """Read the images of one request, or any of them in the same order.

        A caller that watches or cancels its reads gives the `storage` that it does that with.
        """
        storage = storage or self._storage
        container = self.container_of(image_ids[0])
        try:
            if container is None:
                content = storage.read(self._index.path(image_ids[0]), is_known=True)
                return [self._checked(image_ids[0], content)]
            offsets, lengths = self._index.spans[image_ids, 1:].T.tolist()
            if isinstance(container, RowGroup):
                whole = self._decoded_group(container, len(offsets), storage)
                images = container.images_in(whole, offsets)
            else:
                images = container.read(offsets, lengths, storage)
        except OSError as error:
            return [error] * len(image_ids)
        return list(map(self._checked, image_ids, images))

    def is_as_scanned(self, image_id: int, image: Any) -> bool:
        """Compare the content, so a file that was only touched or copied counts as the same."""
        return bool(content_key(len(image), image) == self._index.content_keys.item(image_id))

    def free_memory(self) -> None:
        self._recent_groups = ()

    def _decoded_group(self, group: RowGroup, wanted: int, storage: Storage) -> Any:
        """Decode a row group, and keep it if the next request may want its other rows."""
        whole = dict(self._recent_groups).get(group)
        if whole is None:
            whole = group.whole(storage)
        if wanted < len(whole):
            others = [(other, rows) for other, rows in self._recent_groups if other != group]
            self._recent_groups = (*others, (group, whole))[-_KEPT_GROUPS:]
        return whole

    def _checked(self, image_id: int, image: bytes) -> Outcome:
        """Give an error for an image that has changed, since its boxes may no longer fit it."""
        container = self.container_of(image_id)
        if container and not container.is_fixed(self._index.spans.item(image_id, 1)):
            return image
        if self.is_as_scanned(image_id, image):
            return image
        changed = "its shard" if isinstance(container, (ByteRanges, RowGroup)) else "its file"
        return damage_error(f"{changed} has changed since the dataset was scanned")

    def _can_join(self, spans: list[_Span], span: _Span) -> bool:
        """Tell whether the read that gives some images can also give the next one."""
        first, last = spans[0], spans[-1]
        if span.container_id == LOOSE_FILE or span.container_id != first.container_id:
            return False
        container = self.containers[span.container_id]
        if isinstance(container, ByteRanges):
            is_near = span.offset - last.offset - last.length <= _WIDEST_GAP
            return is_near and span.offset + span.length - first.offset <= PIECE_BYTES
        return isinstance(container, RowGroup)

    def _request_for(self, spans: list[_Span]) -> Request:
        image_ids, container_id = [span.image_id for span in spans], spans[0].container_id
        container = None if container_id == LOOSE_FILE else self.containers[container_id]
        if isinstance(container, RowGroup):
            return Request(image_ids, container.byte_count)
        return Request(image_ids, sum(span.length for span in spans))
