"""Telling the user which settings asked for more memory than there is."""

from __future__ import annotations

from contextlib import contextmanager
from typing import Iterator

import torch

from yolo_data.errors import DataError


class OutOfMemoryError(DataError, MemoryError, torch.cuda.OutOfMemoryError):
    """It is also what numpy and torch raise, for trainers that then retry with a smaller batch."""


@contextmanager
def allocating(purpose: str, byte_count: int, device: torch.device, remedy: str) -> Iterator[None]:
    try:
        yield
    except OutOfMemoryError:  # An inner step has named a more exact cause.
        raise
    except (MemoryError, torch.cuda.OutOfMemoryError):
        # Accelerate and Lightning go by torch's words, and not by the error's type.
        opening = "CUDA out of memory. " if device.type == "cuda" else ""
        raise OutOfMemoryError(
            f"{opening}There is no room on {device} for {purpose}, which would take "
            f"{byte_count / 1e9:.3g} GB. {remedy}"
        ) from None
