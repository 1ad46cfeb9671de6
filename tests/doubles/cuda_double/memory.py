"""The memory of a device: what is allocated, and how much is left."""

import weakref

import torch

from .hazards import Allocation
from .streams import LOCK

_GRAIN = 512  # Torch rounds each allocation up to this.


class DeviceMemory:
    """Torch's allocator keeps what is freed until `empty_cache`. This one never fragments."""

    def __init__(self, double, number):
        self._double, self._number = double, number
        self.allocations = set()
        self.allocated = self.peak_allocated = self.reserved = self.peak_reserved = 0

    @property
    def total(self):
        return int(self._double.total_memory)

    @property
    def free(self):
        return max(self.total - self.reserved, 0)

    def allocate_for_torch(self, storage, stream):
        """Count a host storage as device memory from the pool of `stream`, for all its life."""
        size = _rounded(storage.nbytes())
        with LOCK:
            if size > self.free + self.reserved - self.allocated:
                raise self.out_of_memory(size)
            self.allocated += size
            self.reserved = max(self.reserved, self.allocated)
            self.peak_allocated = max(self.peak_allocated, self.allocated)
            self.peak_reserved = max(self.peak_reserved, self.reserved)
            allocation = Allocation(storage.data_ptr(), storage.nbytes(), self._number, stream)
            self.allocations.add(allocation)
            weakref.finalize(storage, self._free, allocation).atexit = False
            return allocation

    def out_of_memory(self, size):
        return torch.cuda.OutOfMemoryError(
            f"CUDA out of memory. Tried to allocate {size} bytes. GPU {self._number} has a total "
            f"capacity of {self.total} bytes of which {self.free} bytes is free."
        )

    def empty_cache(self):
        self.reserved = self.allocated

    def reset_peaks(self):
        self.peak_allocated, self.peak_reserved = self.allocated, self.reserved

    def _free(self, allocation):
        with LOCK:
            self.allocations.remove(allocation)
            self.allocated -= _rounded(allocation.size)
            allocation.release()


def _rounded(size):
    return -(-size // _GRAIN) * _GRAIN
