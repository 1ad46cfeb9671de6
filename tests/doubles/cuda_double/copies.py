"""Copies between the host and the devices, and which of them make the host wait."""

import torch

from . import active, hazards, streams
from .calls import Call
from .placement import accesses, device_of, is_pinned, pin, put_on_device


def copy_into(target, source, non_blocking=False):
    """Stand in for `Tensor.copy_`."""
    target.copy_(source)
    _account_for(target, source, non_blocking)
    return target


def moved(source, device, dtype=None, non_blocking=False, copy=False, memory_format=None):
    """Stand in for `Tensor.to`. `device` is a GPU's number, or None for the host."""
    is_move = device != device_of(source)
    target = source.to(
        dtype or source.dtype,
        copy=copy or is_move,
        memory_format=memory_format or torch.preserve_format,
    )
    if target is source:
        return source
    if device is not None:
        put_on_device(target, device)
    elif is_move and non_blocking:
        pin(target)  # As torch does, so that the copy really is asynchronous.
    _account_for(target, source, non_blocking)
    return target


def _account_for(target, source, non_blocking):
    used = accesses([source], is_write=False) + accesses([target], is_write=True)
    to_device, from_device = device_of(target), device_of(source)
    if to_device is None and from_device is None:
        for access in used:
            hazards.use_on_host(access)
    elif from_device is None:
        _upload(streams.current_stream(to_device), used, source, non_blocking)
    elif to_device is None:
        # CUDA writes to pageable memory only while the host waits.
        _download(streams.current_stream(from_device), used, non_blocking and is_pinned(target))
    else:
        _copy_on_devices(*map(streams.current_stream, (from_device, to_device)), used)


def _upload(stream, used, source, non_blocking):
    active.double().copies.append(Call.here("upload" if is_pinned(source) else "pageable upload"))
    hazards.queue(stream, used, is_copy=True)
    if non_blocking:  # A pageable source has been staged by the time that the call returns.
        for access in accesses([source], is_write=False):
            hazards.watch_upload(stream, access, source)
    else:
        streams.wait_for(stream, "blocking upload")


def _download(stream, used, is_asynchronous):
    active.double().copies.append(Call.here("download"))
    hazards.queue(stream, used, is_copy=True)
    if not is_asynchronous:
        streams.wait_for(stream, "blocking download")


def _copy_on_devices(source_stream, target_stream, used):
    """Torch copies on the source's stream, with a barrier each way to the target's."""
    source_stream.wait_stream(target_stream)
    hazards.queue(source_stream, used, is_copy=True)
    target_stream.wait_stream(source_stream)
