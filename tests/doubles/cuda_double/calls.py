"""Saying who made a call: on which thread, and from which line."""

import inspect
import threading
from pathlib import PurePath
from typing import NamedTuple

_PRODUCT = "yolo_data"
_GO_BETWEENS = {"contextlib", "numpy", "torch", "torchvision", "triton", "weakref"}


class Call(NamedTuple):
    name: str
    thread: str
    line: str  # As in "yolo_data/devices/backends.py:95".

    @classmethod
    def here(cls, name):
        return cls(name, _thread_name(), calling_line())


def calling_line():
    """Name the innermost line of the product, or else of whatever program called torch."""
    frame, outside = inspect.currentframe(), None
    while frame:
        package = frame.f_globals.get("__package__") or frame.f_globals.get("__name__", "")
        top = package.partition(".")[0]
        if top == _PRODUCT:
            return _line(frame, package.split("."))
        if not outside and package != __package__ and top not in _GO_BETWEENS:
            outside = _line(frame, [])
        frame = frame.f_back
    return outside or "the end of a thread"


def _line(frame, folders):
    return "/".join([*folders, f"{PurePath(frame.f_code.co_filename).name}:{frame.f_lineno}"])


def _thread_name():
    # `current_thread` would add a thread of gRPC's to Python's list of threads, for ever.
    names = {thread.ident: thread.name for thread in threading.enumerate()}
    return names.get(threading.get_ident(), "foreign")
