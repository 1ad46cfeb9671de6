"""The memory that holds decoded images, and who is using each part of it."""

from __future__ import annotations

from contextlib import contextmanager
from dataclasses import dataclass
from typing import Callable, ContextManager, Iterator

import numpy as np
import torch

from yolo_data.devices.backends import Backend
from yolo_data.devices.memory import allocating
from yolo_data.pixels.memory_cache import READ_PAST_END, MemoryCache

_NOWHERE = -1
_ALIGNMENT = 64
MEMORY_REMEDY = "Lower the batch size, model.image_size or dataset.train.block_size."


@dataclass(frozen=True, eq=False)
class EmptySlots:
    """Places that wait for their images to be decoded."""

    image_ids: np.ndarray  # (n,) int64
    places: np.ndarray  # (n,) int64

    @classmethod
    def none(cls) -> EmptySlots:
        return cls(np.empty(0, np.int64), np.empty(0, np.int64))

    def __len__(self) -> int:
        return len(self.places)

    def __getitem__(self, chosen: slice | np.ndarray) -> EmptySlots:
        return EmptySlots(self.image_ids[chosen], self.places[chosen])

    def __add__(self, other: EmptySlots) -> EmptySlots:
        if not (self and other):
            return self or other
        image_ids = np.concatenate([self.image_ids, other.image_ids])
        return EmptySlots(image_ids, np.concatenate([self.places, other.places]))


@dataclass(frozen=True, eq=False)
class Lease:
    """A job's hold on its images. Their slots are not reused before it is released."""

    places: np.ndarray  # (n,) int64, of each real tile
    slots: np.ndarray  # (m,) int64, those places that are slots, each once
    addresses: np.ndarray  # (B, T) int64, of each tile's image, or 0


class ImagePool:
    """Gives each image a place: its own in the cache, or else a slot that is later reused.

    Slots are equal parts of one allocation, so that memory is bounded and cannot fragment. Their
    places are numbered after the cache's. One lock must cover all calls, but not the decoding.
    """

    def __init__(
        self,
        image_bytes: np.ndarray,
        slot_count: int,
        cache: MemoryCache,
        backend: Backend,
        allocate: Callable[[int], torch.Tensor],
    ) -> None:
        """`allocate` gives the slots' memory, which must lie in the backend."""
        cached = self._cached_count = cache.count
        slot_count *= cached < len(image_bytes)
        slot_bytes = -(-(int(image_bytes.max()) + READ_PAST_END) // _ALIGNMENT) * _ALIGNMENT
        self._image_bytes, self._is_filled = image_bytes, cache.is_filled
        self._is_shared = cache.is_shared
        purpose = f"a pool of {slot_count} decoded images"
        with allocating(purpose, slot_count * slot_bytes, backend.device, MEMORY_REMEDY):
            self._allocations = (cache.memory, allocate(slot_count * slot_bytes))
        self._writers = [backend.part_writer(memory) for memory in self._allocations]
        starts = (cache.offsets[:cached], np.arange(slot_count) * slot_bytes)
        self._starts = np.concatenate(starts)
        self.addresses = np.concatenate(  # Of each place.
            [memory.data_ptr() + start for memory, start in zip(self._allocations, starts)]
        )
        self._place_of_image = np.full(len(image_bytes), _NOWHERE, np.int64)
        self._place_of_image[:cached] = np.arange(cached)
        # A stack, so that a slot that is never needed is never touched, and takes no real memory.
        self._free = list(reversed(range(cached, cached + slot_count)))
        self._holds = np.zeros(cached + slot_count, np.int64)  # Leases, and 1 for the plan.
        self._is_awaited = np.zeros(cached + slot_count, bool)
        self._failures: dict[int, tuple[int, str]] = {}  # Image and reason, by place.

    @property
    def is_complete(self) -> bool:
        """Whether every image lies in the cache, so that nothing is ever decoded again."""
        return self._cached_count == len(self._image_bytes) and bool(self._is_filled.all())

    def writing(self, image_id: int, place: int) -> ContextManager[np.ndarray]:
        """Give a flat host array, whose content ends up at an image's place. It needs no lock.

        A decode that fails must leave the context by its exception.
        """
        is_slot, start = place >= self._cached_count, self._starts.item(place)
        part = slice(start, start + self._image_bytes.item(image_id))
        if self._is_shared and not is_slot:
            return self._writing_shared(place, part)
        return self._writers[is_slot](part)

    def lease(
        self, image_ids: np.ndarray, is_last_use: np.ndarray
    ) -> tuple[Lease, EmptySlots] | None:
        """Find places for (B, T) tiles, or return None if there is no room yet."""
        is_real, needs_slot = image_ids >= 0, image_ids >= self._cached_count
        # The tiles may use an image in two blocks. The last says whether it is needed again.
        ids, from_end = np.unique(image_ids[needs_slot][::-1], return_index=True)
        finished = ids[is_last_use[needs_slot][-1 - from_end]]
        absent = ids[self._place_of_image[ids] == _NOWHERE]
        if len(absent) > len(self._free):
            return None
        self._place_of_image[absent] = [self._free.pop() for _ in range(len(absent))]
        self._holds[self._place_of_image[absent]] = 1
        empty_slots = self._awaited(self._unfilled(image_ids[is_real & ~needs_slot]))
        empty_slots += self._awaited(absent)

        places, slots = self._place_of_image[image_ids], self._place_of_image[ids]
        self._holds[slots] += 1
        self._holds[self._place_of_image[finished]] -= 1
        self._place_of_image[finished] = _NOWHERE
        return Lease(places[is_real], slots, self.addresses[places] * is_real), empty_slots

    def settle(self, empty_slots: EmptySlots, failures: dict[int, str]) -> None:
        """Record that images have been decoded, but for those whose ids have a reason why not."""
        places = empty_slots.places
        self._is_awaited[places] = False
        if failures:
            pairs = zip(places.tolist(), empty_slots.image_ids.tolist())
            self._failures.update({place: (i, failures[i]) for place, i in pairs if i in failures})
            places = places[~np.isin(empty_slots.image_ids, list(failures))]
        if self._cached_count:
            self._is_filled[places[places < self._cached_count]] = True

    def is_settled(self, lease: Lease) -> bool:
        return not self._is_awaited[lease.places].any()

    def failures(self, lease: Lease) -> dict[int, str]:
        """Return the reason for each image of a settled lease that could not be decoded."""
        places = self._failures.keys() & lease.places.tolist() if self._failures else ()
        return dict(self._failures[place] for place in places if not self._is_cached(place))

    def release(self, lease: Lease) -> None:
        self._holds[lease.slots] -= 1
        self._free += lease.slots[self._holds[lease.slots] == 0].tolist()

    @contextmanager
    def _writing_shared(self, place: int, part: slice) -> Iterator[np.ndarray]:
        """Another loader may fill the place and draw from it, so only a whole image goes there.

        Two that copy at once write the same bytes, and so need no lock.
        """
        image = np.empty(part.stop - part.start, np.uint8)
        yield image
        if not self._is_filled[place]:
            with self._writers[0](part) as out:
                out[:] = image

    def _is_cached(self, place: int) -> bool:
        """Another loader may have decoded an image that failed here."""
        return place < self._cached_count and bool(self._is_filled[place])

    def _unfilled(self, cached: np.ndarray) -> np.ndarray:
        unfilled = cached[~(self._is_filled[cached] | self._is_awaited[cached])]
        return np.unique(unfilled) if len(unfilled) else unfilled

    def _awaited(self, image_ids: np.ndarray) -> EmptySlots:
        places = self._place_of_image[image_ids]
        self._is_awaited[places] = True
        for place in self._failures.keys() & places.tolist() if self._failures else ():
            del self._failures[place]
        return EmptySlots(image_ids, places)
