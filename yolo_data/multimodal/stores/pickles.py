"""The only module that unpickles a data file."""

from __future__ import annotations

import io
import os
import pickle
import sys
from collections import OrderedDict
from typing import IO, Any, ClassVar

import numpy as np

from yolo_data.errors import DataError
from yolo_data.storage.files import Storage
from yolo_data.storage.paths import StrPath

_HOLDS_POINTERS = 0b111  # numpy's dtype flags ITEM_REFCOUNT, LIST_PICKLE and ITEM_IS_POINTER.


def load_pickle_lines(filename: StrPath | IO[bytes], *, trusted: bool = False) -> list[Any]:
    """Return the pickles that lie back to back in a file, given by its path or open.

    They may hold only plain data and numpy arrays. `trusted=True` lets the file run any code.

    Raises:
        pickle.UnpicklingError: For anything else, and for a record that is cut short.
    """
    if hasattr(filename, "read"):
        return _records(filename.read(), getattr(filename, "name", "The file"), trusted)
    content = Storage().read_bytes(os.path.expanduser(filename), sys.maxsize)
    return _records(content, filename, trusted)


def only_pickle(content: bytes, name: str, trusted: bool) -> Any:
    records = _records(content, name, trusted)
    if len(records) != 1:
        raise DataError(f"{name} should hold one pickle, not {len(records)}.")
    return records[0]


def _records(content: bytes, name: object, trusted: bool) -> list[Any]:
    file, records = io.BytesIO(content), []
    while file.tell() < len(content):
        try:
            records.append((pickle.Unpickler if trusted else _DataUnpickler)(file).load())
        except Exception as error:  # A damaged pickle can raise nearly anything.
            location = f"{name}: record {len(records) + 1}"
            raise pickle.UnpicklingError(f"{location} {_cause(error)}") from error
    return records


def _cause(error: Exception) -> str:
    if isinstance(error, _RefusedError):
        return str(error)
    if isinstance(error, ImportError):
        return f"needs code that is not installed ({error})."
    return f"is cut short or damaged ({type(error).__name__}: {error})."


class _RefusedError(Exception):
    def __init__(self, what: str) -> None:
        super().__init__(
            f"uses {what}, which is not plain data. If you trust the file to run code, "
            "pass trusted=True."
        )


def _plain(dtype: np.dtype[Any]) -> np.dtype[Any]:
    if dtype.flags & _HOLDS_POINTERS:
        raise _RefusedError("a numpy object dtype")
    return dtype


def _dtype(description: Any, align: Any = False, copy: Any = True) -> np.dtype[Any]:
    return _plain(np.dtype(description, bool(align), True))  # A copy, as its state is set next.


def _empty_array(*ignored: Any) -> np.ndarray:
    return np.empty(0, np.int8)  # Its shape, dtype and values all come with its state.


def _array_class(*ignored: Any) -> None:
    # A real pickle only hands the class to `_reconstruct`. Calling it could forge pointers.
    raise _RefusedError("a call of numpy.ndarray")


def _latin1_bytes(text: str, encoding: str) -> bytes:
    if encoding != "latin1":  # Looking up another codec would import it.
        raise _RefusedError(f"the codec {encoding!r}")
    return text.encode("latin1")


# numpy has moved these between modules, so they are taken from the version that is installed.
_NUMPY_HELPERS = {
    ("multiarray", "_reconstruct"): _empty_array,
    ("multiarray", "scalar"): np.float32(0).__reduce__()[0],
    ("numeric", "_frombuffer"): np.zeros(1).__reduce_ex__(5)[0],
}
_ALLOWED: dict[tuple[str, str], Any] = {
    **{
        (module, kind.__name__): kind
        for module in ("builtins", "__builtin__")
        for kind in (set, frozenset, bytes, bytearray, complex)
    },
    **{
        (f"numpy.{core}.{module}", name): helper
        for core in ("core", "_core")
        for (module, name), helper in _NUMPY_HELPERS.items()
    },
    ("_codecs", "encode"): _latin1_bytes,
    ("collections", "OrderedDict"): OrderedDict,
    ("numpy", "dtype"): _dtype,
    ("numpy", "ndarray"): _array_class,
}


class _DataUnpickler(pickle._Unpickler):
    """Loads only plain data. The unpickler in C has no hook for setting an object's state."""

    def find_class(self, module: str, name: str) -> Any:
        if (module, name) not in _ALLOWED:
            raise _RefusedError(f"{module}.{name}")
        return _ALLOWED[module, name]

    def _set_state(self: Any) -> None:
        target = self.stack[-2]
        if not isinstance(target, (np.dtype, np.ndarray, OrderedDict)):
            raise _RefusedError(f"the state of a {type(target).__name__}")
        self.load_build()
        if isinstance(target, np.dtype):
            _plain(target)

    dispatch: ClassVar[Any] = {**pickle._Unpickler.dispatch, pickle.BUILD[0]: _set_state}
