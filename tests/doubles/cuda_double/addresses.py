"""Checking the addresses that one launch of a kernel uses, and collecting them."""

import numpy as np

from . import active
from .hazards import Access
from .placement import accesses
from .streams import LOCK


class KernelMemory:
    """The memory of all devices, as one launch sees it.

    It is stricter than a GPU: an allocation ends at its last byte, and not at that of its page.
    """

    def __init__(self):
        with LOCK:
            live = [
                each for memory in active.double().memories for each in list(memory.allocations)
            ]
        self._allocations = sorted((each for each in live if each.size), key=lambda a: a.start)
        self._starts = np.array([each.start for each in self._allocations], np.int64)
        # An address below every allocation gets the position -1, and so the last entry: 0.
        self._stops = np.array([*(each.stop for each in self._allocations), 0], np.int64)
        self._spans = {False: [], True: []}  # Arrays of starts and stops, by whether they write.

    def load(self, address, size):
        """Return `size` bytes, as a flat array."""
        return self._bytes(address, size, is_write=False)

    def store(self, address, size):
        """Return `size` bytes to write to, as a flat array."""
        return self._bytes(address, size, is_write=True)

    def load_tensor(self, tensor):
        return self._tensor(tensor, is_write=False)

    def store_tensor(self, tensor):
        return self._tensor(tensor, is_write=True)

    def use_elements(self, addresses, size, is_write):
        """Check one load or store instruction, whose elements have `size` bytes."""
        if (addresses % size).any():
            raise active.double().fatal("CUDA error: misaligned address")
        self._use(addresses, addresses + size, is_write)

    def accesses(self):
        """Return all that was used, with spans that touch joined into one."""
        found = []
        for is_write, spans in self._spans.items():
            if spans:
                starts, stops = np.sort(np.concatenate(spans, axis=1))
                positions = self._positions(starts)
                is_gap = (starts[1:] > stops[:-1]) | (positions[1:] != positions[:-1])
                firsts, lasts = np.append(True, is_gap), np.append(is_gap, True)
                rows = np.column_stack([positions[firsts], starts[firsts], stops[lasts]]).tolist()
                found += [
                    Access(self._allocations[position], *span, is_write) for position, *span in rows
                ]
        return found

    def _bytes(self, address, size, is_write):
        self._use(np.array([address]), np.array([address + size]), is_write)
        return Access(None, int(address), int(address + size), is_write).array()

    def _tensor(self, tensor, is_write):
        for access in accesses([tensor], is_write):
            self._use(np.array([access.start]), np.array([access.stop]), is_write)
        return tensor

    def _use(self, starts, stops, is_write):
        if (stops > self._stops[self._positions(starts)]).any():
            raise active.double().fatal("CUDA error: an illegal memory access was encountered")
        if len(starts):
            self._spans[is_write].append(np.stack([starts, stops]))

    def _positions(self, addresses):
        return np.searchsorted(self._starts, addresses, side="right") - 1
