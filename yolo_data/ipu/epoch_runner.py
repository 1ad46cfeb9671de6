"""Iterating over any loader from a chosen position, and checking that its shapes are fixed."""

from __future__ import annotations

import dataclasses
from itertools import islice
from typing import Any, Collection, Generator, Iterable, Iterator, Mapping, NamedTuple

import torch

from yolo_data.errors import DataError
from yolo_data.order.share import Position
from yolo_data.order.state import Identity, identity_in, saved_state


class CheckedBatch(NamedTuple):
    batch: Any
    tensors: list[torch.Tensor]  # Those in the batch, always in the same order.
    boxes_cut: int
    borrowed: list[torch.Tensor]  # The tensors that need not outlast the next batch.


class EpochRunner:
    """Drives the user's loader, either in the caller's process or in PopTorch's child."""

    def __init__(self, loader: Any, batch_size: int, borrowed: Collection[Any]) -> None:
        """`borrowed` is as for `wrap`."""
        self._loader, self._batch_size, self._borrowed = loader, batch_size, borrowed
        self._first_types: dict[str, str] = {}  # Each tensor's shape and dtype, by its name.
        if not hasattr(loader, "__len__"):
            raise DataError(f"The loader must have a length, and {type(loader).__name__} has none.")
        self.steps = len(loader)
        if not self.steps:
            raise DataError(f"The loader has no batches of {batch_size} samples.")
        state = loader.state_dict() if hasattr(loader, "state_dict") else None
        self.state: Mapping[str, Any] | None = state if identity_in(state) else None  # If ours.

    def batches(self, identity: Identity, start: Position) -> Generator[CheckedBatch, None, None]:
        """Yield an epoch from `start` on. A loader of ours checks that `identity` matches."""
        if self.state:
            self._loader.load_state_dict(saved_state(identity, start))
        elif hasattr(self._loader, "set_epoch"):
            self._loader.set_epoch(start.epoch)
        elif hasattr(getattr(self._loader, "sampler", None), "set_epoch"):
            self._loader.sampler.set_epoch(start.epoch)  # The caller cannot reach a child's.
        to_skip = 0 if self.state else start.step  # Another library's loader cannot seek.
        count, cut_so_far = start.step, self._boxes_cut()
        for batch in islice(self._loader, to_skip, None):
            count += 1
            if count > self.steps:
                break
            boxes_cut = self._boxes_cut() - cut_so_far
            cut_so_far += boxes_cut
            yield CheckedBatch(batch, self._tensors_of(batch), boxes_cut, self._borrowed_in(batch))
        if count != self.steps:
            found = count if count < self.steps else "more"
            raise DataError(f"The loader's length is {self.steps}, but it gave {found} batches.")

    def close(self) -> None:
        if hasattr(self._loader, "close"):
            self._loader.close()

    def _boxes_cut(self) -> int:
        return getattr(self._loader, "boxes_cut", 0)

    def _tensors_of(self, batch: Any) -> list[torch.Tensor]:
        # PopTorch's ring would cast another dtype and broadcast a single sample, in silence.
        tensors = dict(_named_tensors(batch, "batch"))
        types = {name: f"{[*tensor.shape]} {tensor.dtype}" for name, tensor in tensors.items()}
        if not self._first_types:
            self._check_first(tensors)
            self._first_types = types
        for name in {**self._first_types, **types}:
            first, now = self._first_types.get(name, "absent"), types.get(name, "absent")
            if first != now:
                raise DataError(
                    f"An IPU needs fixed shapes and dtypes, but {name} was {first} and is now "
                    f"{now}. Pad every batch, the last one too."
                )
        return [tensors[name] for name in self._first_types]

    def _borrowed_in(self, batch: Any) -> list[torch.Tensor]:
        parts = dict(_parts(batch))
        for key in self._borrowed:
            if key not in parts:
                raise DataError(f"borrowed names {key!r}, but a batch has only {[*parts]}.")
        return [tensor for key in self._borrowed for _, tensor in _named_tensors(parts[key], "")]

    def _check_first(self, tensors: dict[str, torch.Tensor]) -> None:
        for name, tensor in tensors.items():
            if tensor.device.type != "cpu":
                raise DataError(f"{name} is on {tensor.device}. An IPU is fed from the CPU.")
        if not any(tensor.shape[:1] == (self._batch_size,) for tensor in tensors.values()):
            raise DataError(
                f"The first batch has no tensor of {self._batch_size} rows, the combined batch "
                "size. The loader must give tensors, and use the batch_size that it is passed."
            )


def _named_tensors(value: Any, name: str) -> Iterator[tuple[str, torch.Tensor]]:
    """Yield each tensor within `value`, with a name for messages, such as `batch.masks[0]`."""
    if isinstance(value, torch.Tensor):
        yield name, value
    for key, part in _parts(value):
        is_attribute = isinstance(key, str) and not isinstance(value, Mapping)
        yield from _named_tensors(part, f"{name}.{key}" if is_attribute else f"{name}[{key!r}]")


def _parts(value: Any) -> Iterable[tuple[Any, Any]]:
    """Return what a container holds, each part with its key, field name or position."""
    if isinstance(value, Mapping):
        return value.items()
    if isinstance(value, tuple) and hasattr(value, "_fields"):
        return zip(value._fields, value)
    if isinstance(value, (list, tuple)):
        return enumerate(value)
    if dataclasses.is_dataclass(type(value)):
        return [(field.name, getattr(value, field.name)) for field in dataclasses.fields(value)]
    return ()
