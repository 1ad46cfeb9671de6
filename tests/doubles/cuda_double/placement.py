"""Where a tensor pretends to be. The mark is on its storage, so every view of it agrees."""

import torch

from . import active, streams
from .hazards import Access, Allocation


def allocation_of(tensor):
    if tensor.layout != torch.strided:
        return None
    return getattr(tensor.untyped_storage(), "allocation", None)


def device_of(tensor):
    """Return the number of a tensor's GPU, or None for the host."""
    allocation = allocation_of(tensor)
    return allocation and allocation.device


def device_named(device):
    """Return the number of the GPU that a `device` argument means, or None for the host."""
    is_gpu = isinstance(device, int) or torch.device(device).type == "cuda"
    return streams.device_number(device) if is_gpu else None


def is_pinned(tensor):
    return allocation_of(tensor) is not None and device_of(tensor) is None


def put_on_device(tensor, device):
    """Make a new host tensor count as allocated on a device, by its current stream."""
    storage, memory = tensor.untyped_storage(), active.double().memories[device]
    storage.allocation = memory.allocate_for_torch(storage, streams.current_stream(device))
    return tensor


def pin(tensor):
    storage = tensor.untyped_storage()
    storage.allocation = Allocation(storage.data_ptr(), storage.nbytes())
    return tensor


def accesses(tensors, is_write):
    """Span each tensor from its first element to its last. Pageable ones are left out."""
    found = []
    for tensor in tensors:
        if (allocation := allocation_of(tensor)) and tensor.numel():
            last = sum((size - 1) * step for size, step in zip(tensor.shape, tensor.stride()))
            start, length = tensor.data_ptr(), (last + 1) * tensor.element_size()
            found.append(Access(allocation, start, start + length, is_write))
    return found


def tensors_in(*values):
    found = []
    for value in values:
        if isinstance(value, torch.Tensor):
            found.append(value)
        elif isinstance(value, (list, tuple)):
            found += tensors_in(*value)
    return found
