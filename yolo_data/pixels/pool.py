"""The memory that holds decoded images, and who is using each part of it."""

from __future__ import annotations

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import torch

from yolo_data.lanes import Lane

_NO_SLOT = -1
_READ_PAST_END = 8  # Renderers may load this many bytes after an image.
_ALIGNMENT = 64


class Vacancy(NamedTuple):
    """A slot that waits for its image to be decoded."""

    image_id: int
    slot: int
    memory: torch.Tensor  # Flat uint8, of exactly the image's size.


@dataclass(frozen=True, eq=False)
class Lease:
    """A batch's hold on its images. Their slots are not reused before it is released."""

    slots: np.ndarray  # (n,) int64, each once
    addresses: np.ndarray  # (B, T) int64, of each tile's image, or 0


class ImagePool:
    """Equal slots in one allocation, so that memory is bounded and cannot fragment.

    It is not thread-safe: one lock must cover all calls. Images may be written outside it.
    """

    def __init__(self, image_bytes: np.ndarray, slot_count: int, lane: Lane) -> None:
        self._image_bytes = image_bytes
        self._slot_bytes = -(-(int(image_bytes.max()) + _READ_PAST_END) // _ALIGNMENT) * _ALIGNMENT
        self._memory = lane.allocate(slot_count * self._slot_bytes)
        # A stack, so that a slot that is never needed is never touched, and takes no real memory.
        self._free = list(reversed(range(slot_count)))
        self._slot_of_image = np.full(len(image_bytes), _NO_SLOT, np.int64)
        self._holds = np.zeros(slot_count, np.int64)  # Leases, and 1 while the plan wants more.
        self._is_settled = np.zeros(slot_count, bool)
        self._failures: dict[int, tuple[int, str]] = {}  # Image and reason, by slot.

    def lease(
        self, image_ids: np.ndarray, is_last_use: np.ndarray
    ) -> tuple[Lease, list[Vacancy]] | None:
        """Find slots for a batch's (B, T) tiles, or return None if there is no room yet."""
        is_real = image_ids >= 0
        tiles = image_ids[is_real]
        # A batch may use an image in two blocks. Its last tile says whether it is needed again.
        ids, places_from_end = np.unique(tiles[::-1], return_index=True)
        finished = ids[is_last_use[is_real][-1 - places_from_end]]
        absent = ids[self._slot_of_image[ids] == _NO_SLOT]
        if len(absent) > len(self._free):
            return None
        vacancies = [self._vacancy(image_id) for image_id in absent.tolist()]

        slots = self._slot_of_image[ids]
        addresses = self._memory.data_ptr() + self._slot_of_image[image_ids] * self._slot_bytes
        self._holds[slots] += 1
        self._holds[self._slot_of_image[finished]] -= 1
        self._slot_of_image[finished] = _NO_SLOT
        return Lease(slots, addresses * is_real), vacancies

    def settle(self, vacancy: Vacancy, failure: str | None) -> None:
        """Record that an image has been decoded, or why it could not be."""
        self._is_settled[vacancy.slot] = True
        if failure is not None:
            self._failures[vacancy.slot] = (vacancy.image_id, failure)

    def is_settled(self, lease: Lease) -> bool:
        return bool(self._is_settled[lease.slots].all())

    def failures(self, lease: Lease) -> dict[int, str]:
        """Return the reason for each image of a settled lease that could not be decoded."""
        slots = self._failures.keys() & lease.slots.tolist() if self._failures else ()
        return dict(self._failures[slot] for slot in slots)

    def release(self, lease: Lease) -> None:
        self._holds[lease.slots] -= 1
        self._free += lease.slots[self._holds[lease.slots] == 0].tolist()

    def _vacancy(self, image_id: int) -> Vacancy:
        slot = self._slot_of_image[image_id] = self._free.pop()
        self._holds[slot], self._is_settled[slot] = 1, False
        self._failures.pop(slot, None)
        start = slot * self._slot_bytes
        return Vacancy(image_id, slot, self._memory[start : start + self._image_bytes[image_id]])
