"""Getting the tensor mode onto every thread, since torch keeps a stack of modes for each."""

import sys
import threading
from contextlib import contextmanager

from .tensors import TensorMode

_thread = threading.local()


class _ModeEntry:
    """It leaves the mode when it is dropped, as a thread's locals are when the thread ends."""

    def __init__(self):
        self._mode = TensorMode().__enter__()
        self._ident, self._get_ident = threading.get_ident(), threading.get_ident

    def __del__(self):
        if self._ident == self._get_ident():  # A fork drops the locals of the other threads.
            self._mode.__exit__(None, None, None)


@contextmanager
def mode_on_python_threads():
    """Cover this thread, and each that Python starts meanwhile."""
    was_covered, profiler = hasattr(_thread, "entry"), threading.getprofile()

    def on_first_call(frame, event, argument):
        sys.setprofile(profiler)
        _cover_python_thread()

    _cover_python_thread()
    threading.setprofile(on_first_call)  # The one public hook that runs on each new thread.
    try:
        yield
    finally:
        threading.setprofile(profiler)
        if not was_covered:
            del _thread.entry


def _cover_python_thread():
    if not hasattr(_thread, "entry"):
        _thread.entry = _ModeEntry()


def cover_foreign_thread():
    """Cover a thread such as gRPC's, from its first use of `torch.cuda` until it leaves Python.

    Leaving the mode any later needs the GIL where it cannot be had: it crashes while Python drops
    the thread's locals, and deadlocks at the thread's end, since Arrow joins it with the GIL held.
    """

    def on_event(frame, event, argument):
        if event == "return" and frame.f_back is None:
            sys.setprofile(None)
            del _thread.entry

    if not hasattr(_thread, "entry"):
        _thread.entry = _ModeEntry()
        sys.setprofile(on_event)
