"""Reading what `torch.save` wrote, on a torch whose own `weights_only` can be made to run code.

That is any torch before 2.10 (CVE-2025-32434 and CVE-2026-24747), such as that of Graphcore's SDK.
Here the pickle only describes its tensors. They are made afterwards, from sizes that were checked.
"""

from __future__ import annotations

import io
import pickle
import zipfile
from collections import OrderedDict
from typing import IO, Any, ClassVar, NamedTuple

import torch

_ZIP_SIGNATURE = b"PK\x03\x04"
_LEGACY_SIGNATURE = 0x1950A86A20F9469CFC6C
_COUNT_BYTES = 8  # Before each storage of the legacy format.
_DTYPES = {
    "DoubleStorage": torch.float64,
    "FloatStorage": torch.float32,
    "HalfStorage": torch.float16,
    "BFloat16Storage": torch.bfloat16,
    "LongStorage": torch.int64,
    "IntStorage": torch.int32,
    "ShortStorage": torch.int16,
    "CharStorage": torch.int8,
    "ByteStorage": torch.uint8,
    "BoolStorage": torch.bool,
}


class _SavedTensor(NamedTuple):
    key: str  # Of its storage.
    offset: int  # In elements, as are the strides.
    shape: tuple[int, ...]
    strides: tuple[int, ...]


def load_tensors(path: str) -> Any:
    """Return the file's dict of tensors, or whatever other plain data it holds.

    Raises pickle.UnpicklingError for any other object, and nearly anything for a damaged file.
    """
    with open(path, "rb") as file:
        is_zip = file.read(len(_ZIP_SIGNATURE)) == _ZIP_SIGNATURE
        file.seek(0)
        content, storages = _read_zip(file) if is_zip else _read_legacy(file)

    def restored(value: Any) -> Any:
        return _tensor(value, storages[value.key]) if isinstance(value, _SavedTensor) else value

    if isinstance(content, dict):
        return {name: restored(value) for name, value in content.items()}
    return restored(content)


def _read_zip(file: IO[bytes]) -> tuple[Any, dict[str, torch.Tensor]]:
    with zipfile.ZipFile(file) as archive:
        members = {name.partition("/")[2]: name for name in archive.namelist()}
        if "byteorder" in members and archive.read(members["byteorder"]) != b"little":
            raise ValueError("it is big-endian")
        unpickler = _Unpickler(io.BytesIO(archive.read(members["data.pkl"])))
        content = unpickler.load()
        return content, {
            key: _storage(archive.read(members[f"data/{key}"]), dtype)
            for key, dtype in unpickler.dtypes.items()
        }


def _read_legacy(file: IO[bytes]) -> tuple[Any, dict[str, torch.Tensor]]:
    """Read the format of torch before 1.6, which is five pickles and then the storages."""
    unpickler = _Unpickler(file)
    signature, _, system, content, keys = (unpickler.load() for _ in range(5))
    if signature != _LEGACY_SIGNATURE or not system["little_endian"]:
        raise ValueError("it is of another format, or big-endian")
    storages = {}
    for key in keys:
        dtype, count = unpickler.dtypes[key], int.from_bytes(file.read(_COUNT_BYTES), "little")
        item_bytes = torch.empty(0, dtype=dtype).element_size()
        storages[key] = _storage(file.read(count * item_bytes), dtype)
    return content, storages


def _storage(content: bytes, dtype: torch.dtype) -> torch.Tensor:
    if not content:
        return torch.empty(0, dtype=dtype)
    return torch.frombuffer(bytearray(content), dtype=dtype)


def _tensor(saved: _SavedTensor, storage: torch.Tensor) -> torch.Tensor:
    """View a storage as a tensor, after checking its bounds in integers that cannot overflow."""
    _, offset, shape, strides = saved
    if not all(type(number) is int and number >= 0 for number in (offset, *shape, *strides)):
        raise ValueError("a tensor's size is not a count")
    last = offset + sum((size - 1) * stride for size, stride in zip(shape, strides))
    if len(shape) != len(strides) or (all(shape) and last >= len(storage)):
        raise ValueError("a tensor is larger than its storage")
    return storage.as_strided(shape, strides, offset)


def _saved_tensor(key: str, offset: int, shape: Any, strides: Any, *ignored: Any) -> _SavedTensor:
    return _SavedTensor(key, offset, tuple(shape), tuple(strides))


def _saved_parameter(tensor: _SavedTensor, *ignored: Any) -> _SavedTensor:
    return tensor


_ALLOWED: dict[tuple[str, str], Any] = {
    ("collections", "OrderedDict"): OrderedDict,
    ("torch._utils", "_rebuild_tensor_v2"): _saved_tensor,
    ("torch._utils", "_rebuild_parameter"): _saved_parameter,
    **{
        (module, name): dtype
        for module in ("torch", "torch.cuda")
        for name, dtype in _DTYPES.items()
    },
}


class _Unpickler(pickle._Unpickler):
    """The unpickler written in C has no hook for the step that sets an object's state."""

    def __init__(self, file: IO[bytes]) -> None:
        super().__init__(file)
        self.dtypes: dict[str, torch.dtype] = {}  # Of each storage, by its key.

    def find_class(self, module: str, name: str) -> Any:
        if (module, name) not in _ALLOWED:
            raise pickle.UnpicklingError(f"{module}.{name} is not plain data")
        return _ALLOWED[module, name]

    def persistent_load(self, storage: Any) -> str:
        _, dtype, key, _, _, *view = storage
        if not isinstance(dtype, torch.dtype) or any(view):
            raise pickle.UnpicklingError("a storage is not plain data")
        self.dtypes[key] = dtype
        return str(key)

    def _drop_state(self: Any) -> None:
        """A state dict's own state is only the versions of its layers."""
        self.stack.pop()

    dispatch: ClassVar[Any] = {**pickle._Unpickler.dispatch, pickle.BUILD[0]: _drop_state}
