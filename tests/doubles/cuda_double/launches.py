"""Triton's driver and launches. With TRITON_INTERPRET set, every launch comes through here."""

import inspect
import threading
from contextlib import contextmanager
from types import SimpleNamespace
from unittest import mock

import numpy as np
import torch

from . import active, hazards, streams
from .addresses import KernelMemory
from .calls import Call
from .kernels import STAND_INS
from .placement import device_of, tensors_in

_MOST_PROGRAMS = (2**31 - 1, 65535, 65535)
_ALIGNMENT = 16  # Triton compiles one kernel for multiples of this, and another for all others.
_INTERPRETER_LOCK = threading.Lock()  # It keeps the running program's id in a global.


@contextmanager
def patched():
    from triton.runtime import driver
    from triton.runtime.interpreter import InterpretedFunction

    active_driver = mock.patch.object(type(driver), "active", property(lambda _: _started_driver()))
    with active_driver, mock.patch.object(InterpretedFunction, "run", _launch):
        yield


def _started_driver():
    from triton.backends.compiler import GPUTarget

    if not active.double().triton_starts:
        raise RuntimeError("Failed to find C compiler. Please specify via CC environment variable.")
    major, minor = active.double().capability
    return SimpleNamespace(get_current_target=lambda: GPUTarget("cuda", 10 * major + minor, 32))


def _launch(kernel, *args, grid, warmup, **kwargs):
    """Like Triton, use the current device and its current stream, wherever the tensors are."""
    _started_driver()
    stream = streams.current_stream()
    options = {name: kwargs.pop(name) for name in sorted(kwargs.keys() - kernel.arg_names)}
    arguments = inspect.signature(kernel.fn).bind(*args, **kwargs)
    arguments.apply_defaults()
    with torch._C.DisableTorchFunction():
        _compile(kernel, stream.device, arguments.arguments, options)
        if not warmup:
            grid = grid(arguments.arguments) if callable(grid) else grid
            _check_launch(grid, arguments.args)
            active.double().launches.append(Call.here(kernel.fn.__name__))
            hazards.queue(stream, _run(kernel, tuple(grid), arguments.args))


def _compile(kernel, device, arguments, options):
    from triton.runtime.errors import PTXASError

    double = active.double()
    forms = (_specialised(kernel, name, value) for name, value in arguments.items())
    key = (kernel.fn, device, *forms, *options.items())
    if key not in double.compiled:
        if not double.triton_compiles:
            raise PTXASError("The CUDA double was told that no kernel compiles.")
        double.compiled.add(key)
        double.compilations.append(Call.here(kernel.fn.__name__))


def _specialised(kernel, name, value):
    """Return as much of an argument as Triton builds into the compiled kernel."""

    def is_exempt(option):
        return bool({name, kernel.arg_names.index(name)} & set(kernel.kwargs.get(option) or ()))

    if "constexpr" in str(kernel.fn.__annotations__.get(name)):
        return value
    if hasattr(value, "data_ptr"):
        kind, number = value.dtype, value.data_ptr()
    elif type(value) is int:
        kind, number = "int32" if -(2**31) <= value < 2**31 else "int64", value
    elif value is None or isinstance(value, (bool, float)):
        return type(value)
    else:  # Such as an integer of numpy's.
        raise TypeError(f"failed to specialize argument of type: {type(value).__name__}")
    if is_exempt("do_not_specialize"):
        return kind
    is_aligned = number % _ALIGNMENT == 0 and not is_exempt("do_not_specialize_on_alignment")
    return kind, number == 1, is_aligned


def _check_launch(grid, args):
    if any(count > most for count, most in zip(grid, _MOST_PROGRAMS)):
        raise active.double().fatal(f"Triton Error [CUDA]: invalid argument, in the grid {grid}")
    if any(tensor.numel() and device_of(tensor) is None for tensor in tensors_in(args)):
        raise active.double().fatal("Pointer argument cannot be accessed from Triton (cpu tensor?)")


def _run(kernel, grid, args):
    """Do a kernel's work, and return what it read and wrote."""
    if 0 in grid:
        return []
    memory, stand_in = KernelMemory(), STAND_INS.get(kernel.fn.__name__)
    if stand_in and not active.double().interprets:
        stand_in(memory, *args)
    else:
        _interpret(kernel, grid, args, memory)
    return memory.accesses()


def _interpret(kernel, grid, args, memory):
    from triton.runtime.interpreter import GridExecutor, interpreter_builder

    def checked(name, mask_position, is_write):
        unchecked = getattr(type(interpreter_builder), name)

        def instruction(pointers, *operands, **keywords):
            mask = np.broadcast_to(operands[mask_position].data, pointers.data.shape).astype(bool)
            size = max(pointers.get_element_ty().primitive_bitwidth // 8, 1)
            memory.use_elements(pointers.data[mask].astype(np.int64), size, is_write)
            return unchecked(interpreter_builder, pointers, *operands, **keywords)

        return mock.patch.object(interpreter_builder, name, instruction)

    loads, stores = checked("create_masked_load", 0, False), checked("create_masked_store", 1, True)
    with _INTERPRETER_LOCK, loads, stores:
        GridExecutor(kernel.rewrite(), kernel.arg_names, grid)(*args)
