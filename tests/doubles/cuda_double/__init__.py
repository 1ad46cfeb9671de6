"""A stand-in for two CUDA devices, which checks what a GPU would get wrong only now and then.

All work runs at once, on the CPU, in ordinary tensors. Beside it the double works out what a GPU
would have been free to reorder, so a missing event is a fault on a fast machine and a slow one.

    with CudaDouble(total_memory=2**30) as double:
        program()
    assert not double.faults

A test gets one from the `gpu` marker, and a whole program from `site/sitecustomize.py`.

It shows nothing about speed, about a GPU's arithmetic, or about whether a kernel compiles. It
judges the order in which the threads really ran: a wait on one thread counts for all of them.
"""

from .double import CudaDouble, is_installed, is_supported

__all__ = ["CudaDouble", "is_installed", "is_supported"]
