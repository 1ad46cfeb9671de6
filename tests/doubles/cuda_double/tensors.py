"""The mode that sees every call on a tensor, and the calls that need an answer of their own."""

import torch
from torch.overrides import TorchFunctionMode

from . import active, operations
from .copies import copy_into, moved
from .placement import allocation_of, device_named, device_of, is_pinned, pin, put_on_device

_UNTOUCHED = {"device", "_parse_to", "__set__", "__delete__"}


class TensorMode(TorchFunctionMode):
    """Torch lifts a mode while it handles a call, so in here every tensor is a plain host one."""

    def __torch_function__(self, function, types, args=(), kwargs=None):
        name, kwargs = getattr(function, "__name__", ""), dict(kwargs or {})
        if not active.installed or name in _UNTOUCHED:
            return function(*args, **kwargs)
        if name == "__get__":
            return _attribute(function, *args)
        if name in _STAND_INS:
            return _STAND_INS[name](*args, **kwargs)
        if name in ("numpy", "__array__") and device_of(args[0]) is not None:
            raise TypeError(
                f"can't convert cuda:{device_of(args[0])} device type tensor to numpy. "
                "Use Tensor.cpu() to copy the tensor to host memory first."
            )
        return operations.run(name, function, args, kwargs)


def _attribute(getter, tensor):
    value, device = getter(tensor), device_of(tensor)
    if device is None:
        return value
    name = getattr(getter.__self__, "__name__", "")
    if name == "grad" and value is not None and not allocation_of(value):
        return put_on_device(value, device)  # The backward pass runs out of the mode's sight.
    answers = {"device": torch.device("cuda", device), "is_cuda": True, "is_cpu": False}
    return answers.get(name, value)


def _to(tensor, *args, copy=False, **kwargs):
    device, dtype, non_blocking, memory_format = torch._C._nn._parse_to(*_named(args), **kwargs)
    if device is not None and device.type not in ("cpu", "cuda"):
        return tensor.to(*args, copy=copy, **kwargs)
    number = device_of(tensor) if device is None else device_named(device)
    return moved(tensor, number, dtype, non_blocking, copy, memory_format)


def _named(args):
    """Spell out a device that is given as a number or as a tensor, which torch would misread."""
    if args and isinstance(args[0], torch.Tensor):
        device = device_of(args[0])
        return ("cpu" if device is None else f"cuda:{device}", args[0].dtype, *args[1:])
    return (f"cuda:{args[0]}", *args[1:]) if args and isinstance(args[0], int) else args


def _cuda(tensor, device=None, non_blocking=False, **kwargs):
    return _to(tensor, "cuda" if device is None else device, non_blocking=non_blocking, **kwargs)


def _as_tensor(data, dtype=None, device=None):
    tensor = data if isinstance(data, torch.Tensor) else torch.as_tensor(data, dtype=dtype)
    return _to(tensor, device, dtype)


def _pin_memory(tensor):
    if device_of(tensor) is not None:
        raise RuntimeError("Only dense CPU tensors can be pinned")
    return tensor if is_pinned(tensor) else pin(tensor.clone())


_STAND_INS = {
    "to": _to,
    "type_as": _to,
    "cuda": _cuda,
    "cpu": lambda tensor, **kwargs: _to(tensor, "cpu", **kwargs),
    "as_tensor": _as_tensor,
    "copy_": copy_into,
    "get_device": lambda tensor: -1 if device_of(tensor) is None else device_of(tensor),
    "is_pinned": is_pinned,
    "pin_memory": _pin_memory,
}
