"""Collates for arrays of any size, alone or in nested dicts."""

from __future__ import annotations

from typing import Any, Callable, Mapping, Sequence

import numpy as np
import torch

from yolo_data.errors import DataError
from yolo_data.layout.padding import length_mask
from yolo_data.multimodal import arguments
from yolo_data.multimodal.arguments import MissingKeyError
from yolo_data.multimodal.tensors import checked_fill, stack_padded, tensor_from
from yolo_data.support.arguments import whole_number
from yolo_data.support.wording import quoted


class VarLengthCollate:
    """Pads each dimension to its largest size in the batch, or to a limit.

    Args:
        ignore_symbol: The value of padding.
        max_shape: Limits for an item's leading dimensions: a tuple, or a dict of them that mirrors
            the items. A limited key `k` gains `k_valid`, and a bare array gives `(padded, valid)`.
        batch_size: Appends fillers, and adds `sample_valid`. One that is given to a call wins.
        overflow: `"truncate"` keeps the leading entries, and counts the rest in `k_dropped`.
    """

    def __init__(
        self,
        ignore_symbol: float = 0,
        *,
        max_shape: Sequence[int] | Mapping[Any, Any] | None = None,
        batch_size: int | None = None,
        overflow: str = "error",
    ) -> None:
        self.ignore_symbol = ignore_symbol
        self._max_shape = None if max_shape is None else _checked_limits(max_shape)
        self._batch_size = self._checked_size(batch_size)
        self._truncates = arguments.should_truncate(overflow)

    def __call__(self, batch: Sequence[Any], *, batch_size: int | None = None) -> Any:
        batch_size = self._checked_size(batch_size) or self._batch_size
        sample_count = arguments.padded_batch_size(batch, batch_size)
        limits = () if self._max_shape is None else self._max_shape
        if not isinstance(batch[0], Mapping):
            padded, sizes = self._pad(batch, limits, sample_count, "item")
            if self._max_shape is None:
                return padded
            return padded, _valid_mask(sizes, limits, sample_count)
        collated = self._collate_dicts(batch, limits, sample_count, "item")
        if batch_size:
            is_real = torch.arange(sample_count) < len(batch)
            _add_new_key(collated, "sample_valid", is_real, batch[0])
        return collated

    def _checked_size(self, batch_size: int | None) -> int | None:
        if batch_size is not None and self._max_shape is None:
            raise DataError("batch_size needs max_shape. Pass {} if no size varies.")
        return arguments.optional_limit("batch_size", batch_size)

    def _collate_dicts(
        self, items: Sequence[Any], limits: Any, sample_count: int, name: str
    ) -> Any:
        first = items[0]
        for number, item in enumerate(items):
            if not isinstance(item, Mapping) or item.keys() != first.keys():
                found = f"the keys {list(item)}" if isinstance(item, Mapping) else "no dict"
                raise DataError(f"{name}: sample {number} has {found}, and sample 0 {list(first)}.")
        if isinstance(limits, dict) and (unknown := [key for key in limits if key not in first]):
            raise DataError(f"max_shape names {unknown}, and {name} has the keys {list(first)}.")
        collated: dict[Any, Any] = {}
        for key in first:
            values, inner = [item[key] for item in items], f"{name}[{key!r}]"
            key_limits = limits.get(key, ()) if isinstance(limits, dict) else limits
            if isinstance(values[0], Mapping):
                collated[key] = self._collate_dicts(values, key_limits, sample_count, inner)
                continue
            collated[key], sizes = self._pad(values, key_limits, sample_count, inner)
            if key_limits:
                valid = _valid_mask(sizes, key_limits, sample_count)
                _add_new_key(collated, f"{key}_valid", valid, first)
            if key_limits and self._truncates:
                dropped = np.zeros((sample_count, len(key_limits)), np.int64)
                dropped[: len(sizes)] = np.maximum(sizes[:, : len(key_limits)] - key_limits, 0)
                _add_new_key(collated, f"{key}_dropped", torch.from_numpy(dropped), first)
        return collated

    def _pad(
        self, values: Sequence[Any], limits: Any, sample_count: int, name: str
    ) -> tuple[torch.Tensor, np.ndarray]:
        """Return the padded values, and their (samples, dimensions) sizes before the padding."""
        tensors, sizes = _tensors_and_sizes(values, name)
        if isinstance(limits, dict) or len(limits) > sizes.shape[1]:
            raise DataError(f"max_shape is {limits} for {name} of shape {tuple(tensors[0].shape)}.")
        smallest, largest = sizes.min(axis=0).tolist(), sizes.max(axis=0).tolist()
        if not self._truncates:
            for axis, limit in enumerate(limits):
                unit = f"along dimension {axis} of {name}"
                arguments.check_fit(sizes[:, axis], unit, "max_shape", limit)
        if self._max_shape is not None and smallest[len(limits) :] != largest[len(limits) :]:
            raise DataError(
                f"The shape of {name} varies from {tuple(smallest)} to {tuple(largest)}. "
                "Give max_shape a limit for each dimension that varies."
            )
        shape, fill = (*limits, *largest[len(limits) :]), 0.0
        is_any_short = any(size < padded_size for size, padded_size in zip(smallest, shape))
        if is_any_short or sample_count > len(values):
            fill = checked_fill(f"ignore_symbol for {name}", self.ignore_symbol, tensors[0].dtype)
        return stack_padded(tensors, (sample_count, *shape), fill), sizes


class MetaCollate:
    """Keeps each dict's `meta_name` value out of `collate`, and lists them last."""

    def __init__(self, meta_name: str = "meta", collate: Callable[..., Any] | None = None) -> None:
        self.meta_name = meta_name
        self.collate = VarLengthCollate() if collate is None else collate

    def __call__(self, batch: Sequence[Any], **options: Any) -> Any:
        """`options`, such as `batch_size`, go to `collate`."""
        arguments.padded_batch_size(batch, None)
        if not isinstance(batch[0], Mapping):
            return self.collate(batch, **options)
        for number, item in enumerate(batch):
            if not isinstance(item, Mapping) or self.meta_name not in item:
                raise MissingKeyError(f"Sample {number} has no key {quoted(self.meta_name)}.")
        without_meta = [{key: item[key] for key in item if key != self.meta_name} for item in batch]
        meta = [item[self.meta_name] for item in batch]
        return {**self.collate(without_meta, **options), self.meta_name: meta}


def _checked_limits(limits: Any) -> Any:
    if isinstance(limits, Mapping):
        return {key: _checked_limits(inner) for key, inner in limits.items()}
    if not isinstance(limits, (tuple, list)):
        raise DataError(
            f"max_shape takes tuples, such as (32,), or dicts of them, not {quoted(limits)}."
        )
    return tuple(whole_number("A limit in max_shape", limit, 0) for limit in limits)


def _tensors_and_sizes(values: Sequence[Any], name: str) -> tuple[list[torch.Tensor], np.ndarray]:
    tensors = [
        value if isinstance(value, torch.Tensor) else _tensor(value, name) for value in values
    ]
    dtype, rank = tensors[0].dtype, tensors[0].ndim
    sizes: list[int] = []
    for number, tensor in enumerate(tensors):
        shape = tensor.shape
        if tensor.dtype != dtype or len(shape) != rank:
            raise DataError(
                f"{name} is {tensor.dtype} of rank {len(shape)} in sample {number}, and "
                f"{dtype} of rank {rank} in sample 0. Give all samples one dtype and rank."
            )
        sizes += shape
    return tensors, np.array(sizes, np.int64).reshape(len(tensors), rank)


def _tensor(value: Any, name: str) -> torch.Tensor:
    if isinstance(value, np.ndarray) and value.dtype.kind in "biufc":
        return tensor_from(value)
    found = f"ndarray of {value.dtype}" if isinstance(value, np.ndarray) else type(value).__name__
    raise TypeError(
        f"{name} has the type {found}. Make it a tensor or an array of numbers, "
        "or set it aside with MetaCollate."
    )


def _valid_mask(sizes: np.ndarray, limits: tuple[int, ...], sample_count: int) -> torch.Tensor:
    valid = np.zeros((sample_count, *limits), bool)
    real = valid[: len(sizes)]
    real[...] = True
    for axis, limit in enumerate(limits):
        others = [other + 1 for other in range(len(limits)) if other != axis]
        real &= np.expand_dims(length_mask(sizes[:, axis], limit), others)
    return torch.from_numpy(valid)


def _add_new_key(
    collated: dict[Any, Any], key: str, value: torch.Tensor, item: Mapping[Any, Any]
) -> None:
    if key in item or key in collated:
        raise DataError(f"The collate adds the key {quoted(key)}, which is taken. Rename yours.")
    collated[key] = value
