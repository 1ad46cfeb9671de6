"""The memory that holds decoded images: a cache that lasts, and slots that jobs lease."""

from __future__ import annotations

from contextlib import contextmanager
from dataclasses import dataclass
from typing import Callable, ContextManager, Iterator, NamedTuple

import numpy as np
import torch

from yolo_data.devices.backends import Backend
from yolo_data.devices.memory import allocating

READ_PAST_END = 128  # Renderers may load this many bytes after an image.
_NO_SLOT = -1
_ALIGNMENT = 64
MEMORY_REMEDY = "Lower the batch size, model.image_size or dataset.train.block_size."
_CACHE_REMEDY = "Lower dataset.cache_budget_gb, or turn cache_data off."


@dataclass(frozen=True, eq=False)
class EmptySlots:
    """Slots that wait for their images to be decoded."""

    image_ids: np.ndarray  # (n,) int64
    slots: np.ndarray  # (n,) int64

    @classmethod
    def none(cls) -> EmptySlots:
        return cls(np.empty(0, np.int64), np.empty(0, np.int64))

    def __len__(self) -> int:
        return len(self.slots)

    def __getitem__(self, chosen: slice | np.ndarray) -> EmptySlots:
        return EmptySlots(self.image_ids[chosen], self.slots[chosen])

    def __add__(self, other: EmptySlots) -> EmptySlots:
        if not (self and other):
            return self or other
        image_ids = np.concatenate([self.image_ids, other.image_ids])
        return EmptySlots(image_ids, np.concatenate([self.slots, other.slots]))


@dataclass(frozen=True, eq=False)
class Lease:
    """A job's hold on its images. Their slots are not reused before it is released."""

    slots: np.ndarray  # (n,) int64, of each cell that has an image
    reusable: np.ndarray  # (m,) int64, those of them that are not the cache's, each once
    addresses: np.ndarray  # (B, cells) int64, of each cell's image, or 0


class ImagePool:
    """Gives each image a slot: a lasting one in the cache, or else one that is later reused.

    Reusable slots are equal parts of one allocation, so that memory is bounded and cannot fragment.
    They are numbered after the cache's. One lock must cover all calls, but not the decoding.
    """

    def __init__(
        self,
        image_bytes: np.ndarray,
        slot_count: int,
        cache: MemoryCache,
        backend: Backend,
        allocate: Callable[[int], torch.Tensor],
    ) -> None:
        """`allocate` gives the memory of the reusable slots, on the backend's device."""
        cached = self._cached_count = cache.count
        if cached == len(image_bytes):
            slot_count = 0
        slot_bytes = -(-(int(image_bytes.max()) + READ_PAST_END) // _ALIGNMENT) * _ALIGNMENT
        self._image_bytes, self._is_filled = image_bytes, cache.is_filled
        self._is_shared = cache.is_shared
        purpose = f"a pool of {slot_count} decoded images"
        with allocating(purpose, slot_count * slot_bytes, backend.device, MEMORY_REMEDY):
            self._memory = allocate(slot_count * slot_bytes)
        self._write_cached = backend.part_writer(cache.memory)
        self._write_reusable = backend.part_writer(self._memory)
        cache_starts, reusable_starts = cache.offsets[:cached], np.arange(slot_count) * slot_bytes
        self._starts = np.concatenate([cache_starts, reusable_starts])
        self.addresses = np.concatenate(  # Of each slot.
            [cache.memory.data_ptr() + cache_starts, self._memory.data_ptr() + reusable_starts]
        )
        self._slot_of_image = np.full(len(image_bytes), _NO_SLOT, np.int64)
        self._slot_of_image[:cached] = np.arange(cached)
        # A stack, so that a slot that is never needed is never touched, and takes no real memory.
        self._free = list(reversed(range(cached, cached + slot_count)))
        self._holds = np.zeros(cached + slot_count, np.int64)  # Leases, and 1 for the plan.
        self._is_awaited = np.zeros(cached + slot_count, bool)
        self._failures: dict[int, tuple[int, str]] = {}  # Image and reason, by slot.

    @property
    def is_complete(self) -> bool:
        """Whether every image lies in the cache, so that nothing is ever decoded again."""
        return self._cached_count == len(self._image_bytes) and bool(self._is_filled.all())

    def writing(self, image_id: int, slot: int) -> ContextManager[np.ndarray]:
        """Give a flat host array, whose content ends up at an image's slot. It needs no lock.

        A decode that fails must leave the context by its exception.
        """
        start = self._starts.item(slot)
        part = slice(start, start + self._image_bytes.item(image_id))
        if slot >= self._cached_count:
            return self._write_reusable(part)
        return self._writing_shared(slot, part) if self._is_shared else self._write_cached(part)

    def lease(
        self, image_ids: np.ndarray, is_last_use: np.ndarray
    ) -> tuple[Lease, EmptySlots] | None:
        """Find slots for the (B, cells) images, or return None if too few are free."""
        is_real, is_uncached = image_ids >= 0, image_ids >= self._cached_count
        # The cells may use an image in two blocks. The last says whether it is needed again.
        ids, from_end = np.unique(image_ids[is_uncached][::-1], return_index=True)
        finished = ids[is_last_use[is_uncached][-1 - from_end]]
        absent = ids[self._slot_of_image[ids] == _NO_SLOT]
        if len(absent) > len(self._free):
            return None
        self._slot_of_image[absent] = [self._free.pop() for _ in range(len(absent))]
        self._holds[self._slot_of_image[absent]] = 1
        empty_slots = self._await(self._unfilled(image_ids[is_real & ~is_uncached]))
        empty_slots += self._await(absent)

        slots, reusable = self._slot_of_image[image_ids], self._slot_of_image[ids]
        self._holds[reusable] += 1
        self._holds[self._slot_of_image[finished]] -= 1
        self._slot_of_image[finished] = _NO_SLOT
        addresses = np.where(is_real, self.addresses[slots], 0)
        return Lease(slots[is_real], reusable, addresses), empty_slots

    def settle(self, empty_slots: EmptySlots, failures: dict[int, str]) -> None:
        """Record that images have been decoded, but for those whose ids have a reason why not."""
        slots = empty_slots.slots
        self._is_awaited[slots] = False
        if failures:
            pairs = zip(slots.tolist(), empty_slots.image_ids.tolist())
            self._failures.update({slot: (i, failures[i]) for slot, i in pairs if i in failures})
            slots = slots[~np.isin(empty_slots.image_ids, list(failures))]
        if self._cached_count:
            self._is_filled[slots[slots < self._cached_count]] = True

    def is_settled(self, lease: Lease) -> bool:
        return not self._is_awaited[lease.slots].any()

    def failures(self, lease: Lease) -> dict[int, str]:
        """Return the reason for each image of a settled lease that could not be decoded."""
        if not self._failures:
            return {}
        failed = self._failures.keys() & lease.slots.tolist()
        return dict(self._failures[slot] for slot in failed if not self._is_cached(slot))

    def release(self, lease: Lease) -> None:
        self._holds[lease.reusable] -= 1
        self._free += lease.reusable[self._holds[lease.reusable] == 0].tolist()

    @contextmanager
    def _writing_shared(self, slot: int, part: slice) -> Iterator[np.ndarray]:
        """Another loader may fill the slot and render from it, so only a whole image goes there.

        Two that copy at once write the same bytes, and so need no lock.
        """
        image = np.empty(part.stop - part.start, np.uint8)
        yield image
        if not self._is_filled[slot]:
            with self._write_cached(part) as out:
                out[:] = image

    def _is_cached(self, slot: int) -> bool:
        """Say whether the cache has a slot's image, as it may through another loader."""
        return slot < self._cached_count and bool(self._is_filled[slot])

    def _unfilled(self, cached: np.ndarray) -> np.ndarray:
        """Return, once each, those images of the cache that nobody has begun to decode."""
        unfilled = cached[~(self._is_filled[cached] | self._is_awaited[cached])]
        return np.unique(unfilled) if len(unfilled) else unfilled

    def _await(self, image_ids: np.ndarray) -> EmptySlots:
        """Note that the slots of some images wait for a decode, and return those slots."""
        slots = self._slot_of_image[image_ids]
        self._is_awaited[slots] = True
        if self._failures:
            for slot in self._failures.keys() & slots.tolist():
                del self._failures[slot]
        return EmptySlots(image_ids, slots)


class SharedArrays(NamedTuple):
    """Memory that other loaders also fill. It stays mapped while any view of it is in use."""

    is_filled: np.ndarray  # (count,) bool. A flag is set after its pixels, and is never cleared.
    pixels: np.ndarray  # (bytes,) uint8, with READ_PAST_END to spare


class MemoryCache:
    """Memory for the first `count` images, end to end, which the first epoch fills.

    A renderer on the same device reads the images in place. For any other, they are copied out.
    """

    def __init__(
        self,
        image_bytes: np.ndarray,
        count: int,
        backend: Backend,
        shared: SharedArrays | None = None,
    ) -> None:
        self.count, self.is_shared = count, shared is not None
        self.offsets = np.concatenate([[0], np.cumsum(image_bytes[:count])])
        if shared:
            self.memory, self.is_filled = torch.from_numpy(shared.pixels), shared.is_filled
            return
        byte_count = int(self.offsets[-1]) + READ_PAST_END
        with allocating("the pixel cache", byte_count, backend.device, _CACHE_REMEDY):
            self.memory = backend.allocate(byte_count)
        self.is_filled = np.zeros(count, bool)

    def holds(self, image_id: int) -> bool:
        return bool(self.is_filled[image_id : image_id + 1].any())

    def load(self, image_id: int, out: np.ndarray) -> bool:
        if not self.holds(image_id):
            return False
        out[:] = self.view_of(image_id)
        return True

    def save(self, image_id: int, image: np.ndarray) -> None:
        if image_id < self.count and not self.is_filled[image_id]:
            self.view_of(image_id)[:] = image
            self.is_filled[image_id] = True

    def close(self) -> None:
        """Only let go of the memory, since a thread that is still at work may hold a view."""
        self.count, self.is_filled = 0, np.zeros(0, bool)
        self.memory = torch.empty(0, dtype=torch.uint8, device="cpu")

    def view_of(self, image_id: int) -> np.ndarray:
        """Return the flat bytes of an image, in a cache on the host."""
        return self.memory.numpy()[self.offsets[image_id] : self.offsets[image_id + 1]]
