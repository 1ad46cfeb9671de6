"""Any other torch function: it runs on the host, and its result shows what it read and wrote."""

import re

import torch

from . import active, hazards, streams
from .placement import (
    accesses,
    allocation_of,
    device_named,
    device_of,
    pin,
    put_on_device,
    tensors_in,
)

# They hand values to Python. Any other function that returns no tensor reads only metadata.
_READ_VALUES = {
    *("item", "tolist", "numpy", "equal", "allclose", "is_nonzero", "__array__", "__contains__"),
    *("__bool__", "__int__", "__index__", "__float__", "__repr__", "__format__"),
}
# The shape of their result depends on values, so the host waits to learn it.
_SHAPED_BY_VALUES = {
    *("nonzero", "argwhere", "masked_select", "bincount", "nms"),
    *("unique", "unique_consecutive"),
}
_FROM_HOST_VALUES = {"tensor", "new_tensor"}
_INDEXING = {"__getitem__", "__setitem__"}
_IN_PLACE_OPERATORS = {
    *("__iadd__", "__isub__", "__imul__", "__idiv__", "__itruediv__", "__ifloordiv__", "__imod__"),
    *("__ipow__", "__iand__", "__ior__", "__ixor__", "__ilshift__", "__irshift__"),
}
_METADATA_IN_PLACE = {"requires_grad_", "detach_", "squeeze_", "unsqueeze_", "t_", "transpose_"}
_HOST_REFUSAL = re.compile(r"can't allocate memory: you tried to allocate (\d+) bytes")


def run(name, function, args, kwargs):
    inputs = tensors_in(args, list(kwargs.values()))
    device, wants_pinned = _device_of_result(inputs, kwargs), kwargs.pop("pin_memory", False)
    if device is not None and wants_pinned:
        raise RuntimeError("Only dense CPU tensors can be pinned")
    if device is not None and kwargs.get("device") is not None:
        kwargs["device"] = "cpu"
    try:
        result = function(*args, **kwargs)
    except RuntimeError as error:
        if device is not None and (refusal := _HOST_REFUSAL.search(str(error))):
            raise active.double().memories[device].out_of_memory(int(refusal[1])) from None
        raise
    if device is None and not wants_pinned and not any(map(allocation_of, inputs)):
        return result

    created = _with_new_storage(tensors_in(result), inputs)
    changed = _changed(name, args, kwargs)
    if not (created or changed or name in _READ_VALUES):
        return result  # A view, or a question about metadata.
    read = [] if name.startswith("new_") or name.endswith("_like") else inputs
    _check_same_device(name, read)
    if device is None:
        _account_on_host(read, changed, created if wants_pinned else [])
    else:
        _account_on_device(name, device, read, changed, created)
        if _makes_host_wait(name, args, inputs):
            streams.wait_for(streams.current_stream(device), name)
    return result


def _device_of_result(inputs, kwargs):
    if kwargs.get("device") is not None:
        return device_named(kwargs["device"])
    return next((device for device in map(device_of, inputs) if device is not None), None)


def _with_new_storage(outputs, inputs):
    known = [tensor.untyped_storage() for tensor in inputs]
    return [tensor for tensor in outputs if tensor.untyped_storage() not in known]


def _changed(name, args, kwargs):
    if name == "__setitem__":
        part = args[0][args[1]]
        return [part if allocation_of(part) else args[0]]  # Fancy indexing gives no view.
    is_in_place = name.endswith("_") and not name.endswith("__") and name not in _METADATA_IN_PLACE
    if is_in_place or name in _IN_PLACE_OPERATORS or kwargs.get("inplace"):
        return tensors_in(args[0] if args else list(kwargs.values()))
    return tensors_in(kwargs.get("out"))


def _check_same_device(name, tensors):
    # A host scalar may go anywhere. Host indices and values may go with a tensor on a device.
    allows_host = name in _INDEXING and device_of(tensors[0]) is not None
    devices = {
        device_of(tensor)
        for tensor in tensors
        if device_of(tensor) is not None or (tensor.dim() and not allows_host)
    }
    if len(devices) > 1:
        found = " and ".join(sorted("cpu" if n is None else f"cuda:{n}" for n in devices))
        raise active.double().fatal(
            f"Expected all tensors to be on the same device, but {name} found {found}"
        )


def _account_on_host(read, changed, to_pin):
    for access in accesses(read, is_write=False) + accesses(changed, is_write=True):
        hazards.use_on_host(access)
    for tensor in to_pin:
        pin(tensor)


def _account_on_device(name, device, read, changed, created):
    for tensor in created:
        if not allocation_of(tensor):  # Several results may share one storage.
            put_on_device(tensor, device)
    if "empty" not in name.split("_"):  # Allocating alone queues no work.
        if name == "__setitem__":
            read = read[1:]
        on_device = [tensor for tensor in read if device_of(tensor) is not None]
        used = accesses(on_device, is_write=False) + accesses(changed + created, is_write=True)
        hazards.queue(streams.current_stream(device), used)


def _makes_host_wait(name, args, inputs):
    if name in _INDEXING:
        has_mask = any(index.dtype == torch.bool for index in tensors_in(args[1]))
        is_fill = name == "__setitem__" and not tensors_in(args[2])
        from_host = any(tensor.dim() and device_of(tensor) is None for tensor in inputs)
        return from_host or (has_mask and not is_fill)
    is_nonzero = name == "where" and len(args) == 1
    return is_nonzero or name in _READ_VALUES | _SHAPED_BY_VALUES | _FROM_HOST_VALUES
