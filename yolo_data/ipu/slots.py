"""Sending any batch through PopTorch's ring, whose slots hold only a flat list of fixed tensors.

A slot is an envelope of bytes, then the batch's tensors. The envelope holds a pickled message, in
which those tensors are only numbers. A message that outgrows it goes on in the next slots. Both
ends are processes of one program, so nothing foreign is ever unpickled.
"""

from __future__ import annotations

import io
import pickle
import struct
from dataclasses import dataclass
from typing import Any, Iterator, Sequence

import numpy as np
import torch

from yolo_data.devices.memory import SpareBuffers

Tensors = Sequence[torch.Tensor]
_HEADER = struct.Struct("q")  # The bytes of the message that are in this slot or still to come.
_SMALLEST_ENVELOPE = 1 << 16
_LARGE_BYTES = 1 << 20  # New pages for such a tensor take several times as long as its copy.


@dataclass(frozen=True)
class ChildMessage:
    """What the child has to say at one step."""

    warnings: Sequence[Warning]
    batch: Any = None
    boxes_cut: int = 0
    error: BaseException | None = None
    traceback: str = ""


class SlotWriter:
    """The first message fixes the size of the envelope, as the first slot fixes the ring."""

    def __init__(self) -> None:
        self._room = 0
        self._tensors: Tensors = ()

    def slots(
        self, message: ChildMessage, tensors: Tensors = (), borrowed: Tensors = ()
    ) -> Iterator[list[Any]]:
        """The reader gets views of the ring for the `borrowed` ones, and copies of the rest."""
        pickled = memoryview(_pickled(message, tensors, borrowed))
        self._room = self._room or max(_SMALLEST_ENVELOPE, 2 * len(pickled))
        self._tensors = tensors or self._tensors  # An error must fill a whole slot too.
        for start in range(0, len(pickled), self._room):
            content = _HEADER.pack(len(pickled) - start) + pickled[start : start + self._room]
            envelope = np.zeros(_HEADER.size + self._room, np.uint8)
            envelope[: len(content)] = np.frombuffer(content, np.uint8)
            yield [torch.from_numpy(envelope), *self._tensors]


class Copier:
    """Copies tensors out of the ring, into memory that the caller has let go of if there is any."""

    def __init__(self) -> None:
        self._spares: dict[int, SpareBuffers] = {}  # By their number of bytes.

    def copy_of(self, tensor: torch.Tensor) -> torch.Tensor:
        size = tensor.numel() * tensor.element_size()
        if size < _LARGE_BYTES or not tensor.is_contiguous():
            return tensor.clone()
        if size not in self._spares:
            self._spares[size] = SpareBuffers((size,), np.uint8, most_kept=2)
        return self._spares[size].tensor().view(tensor.dtype).view(tensor.shape).copy_(tensor)


def read_message(slots: Iterator[Tensors], copier: Copier) -> ChildMessage:
    """Take the next message."""
    pickled = io.BytesIO()
    is_whole = False
    while not is_whole:
        envelope, *tensors = next(slots)
        content = envelope.numpy().data
        (left,) = _HEADER.unpack_from(content)
        is_whole = pickled.write(content[_HEADER.size :][:left]) == left
    pickled.seek(0)
    return _Unpickler(pickled, tensors, copier).load()


def _pickled(message: ChildMessage, tensors: Tensors, borrowed: Tensors) -> bytes:
    pickled = io.BytesIO()
    _Pickler(pickled, tensors, borrowed).dump(message)
    return pickled.getvalue()


class _Pickler(pickle.Pickler):
    def __init__(self, file: io.BytesIO, tensors: Tensors, borrowed: Tensors) -> None:
        super().__init__(file, pickle.HIGHEST_PROTOCOL)
        lent = set(map(id, borrowed))
        self._references = {
            id(each): (place, id(each) in lent) for place, each in enumerate(tensors)
        }

    def persistent_id(self, value: Any) -> tuple[int, bool] | None:
        return self._references.get(id(value))


class _Unpickler(pickle.Unpickler):
    def __init__(self, file: io.BytesIO, tensors: Tensors, copier: Copier) -> None:
        super().__init__(file)
        self._tensors, self._copier = tensors, copier

    def persistent_load(self, reference: tuple[int, bool]) -> torch.Tensor:
        place, is_borrowed = reference
        tensor = self._tensors[place]
        return tensor if is_borrowed else self._copier.copy_of(tensor)
