"""Checking the arguments that every pipeline takes: limits, `overflow`, and `rng`."""

from __future__ import annotations

from typing import Any, Sized

import numpy as np

from yolo_data.errors import DataError
from yolo_data.support.arguments import whole_number
from yolo_data.support.wording import quoted


class MissingKeyError(DataError, KeyError):
    """A KeyError that the command line shows as it does any DataError."""

    __str__ = Exception.__str__  # That of KeyError puts the message in quotes.


def probability(name: str, value: Any) -> float:
    try:
        if 0 <= value <= 1:
            return float(value)
    except TypeError:
        pass
    raise DataError(f"{name} must be a probability from 0 to 1, not {quoted(value)}.")


def optional_limit(name: str, value: Any) -> int | None:
    return None if value is None else whole_number(name, value, 1)


def should_truncate(overflow: str) -> bool:
    if overflow not in ("error", "truncate"):
        raise DataError(f"overflow must be 'error' or 'truncate', not {quoted(overflow)}.")
    return overflow == "truncate"


def overflow_error(sample: str, size: int, unit: str, name: str, limit: int) -> DataError:
    return DataError(
        f"{sample} has {size} {unit}, and {name} is {limit}. "
        f"Raise {name}, or set overflow to 'truncate'."
    )


def check_fit(sizes: np.ndarray, unit: str, name: str, limit: int) -> None:
    """Raise for the first sample of a batch whose size is past the limit."""
    if sizes.max() > limit:
        sample = int(np.argmax(sizes > limit))
        raise overflow_error(f"Batch sample {sample}", sizes[sample], unit, name, limit)


def padded_batch_size(batch: Sized, batch_size: int | None) -> int:
    """Return the number of samples that a batch will have, fillers included."""
    if not len(batch):
        raise DataError("The batch is empty.")
    sample_count = optional_limit("batch_size", batch_size) or len(batch)
    if len(batch) > sample_count:
        raise DataError(f"The batch has {len(batch)} samples, and batch_size is {sample_count}.")
    return sample_count


def generator(rng: np.random.Generator | None) -> np.random.Generator:
    if rng is None:
        return np.random.default_rng()
    if not isinstance(rng, np.random.Generator):
        raise DataError(f"rng must be None or numpy.random.default_rng(seed), not {quoted(rng)}.")
    return rng
