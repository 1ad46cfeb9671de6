"""Turning the argument `device` into a device that exists."""

from __future__ import annotations

import torch

from yolo_data.devices.obstacles import gist_of
from yolo_data.errors import DataError, warn
from yolo_data.support.wording import counted, quoted


def chosen_device(device: str | torch.device) -> torch.device:
    """Return a device that exists, with its number if it is a GPU."""
    if device == "auto":
        return _best_device()
    try:
        parsed = torch.device(device)
    except (RuntimeError, TypeError):
        parsed = None
    if parsed is None or parsed.type not in ("cpu", "cuda", "mps"):
        raise DataError(
            f"device must be 'auto', 'cpu', 'cuda', 'cuda:N' or 'mps', not {quoted(device)}."
        )
    if parsed.type == "cpu":
        return torch.device("cpu")
    if parsed.type == "mps":
        count = int(torch.backends.mps.is_available())
    else:
        count = torch.cuda.device_count() if torch.cuda.is_available() else 0
    if (parsed.index or 0) >= count:
        found = f"only {counted(count, 'GPU')}" if count else "no such GPU"
        raise DataError(
            f"Cannot use the device '{device}', since torch finds {found}. Use 'cpu' or 'auto'."
        )
    current = torch.cuda.current_device() if parsed.type == "cuda" else 0
    return torch.device(parsed.type, current if parsed.index is None else parsed.index)


def _best_device() -> torch.device:
    if not torch.cuda.is_available():
        return torch.device("cpu")
    try:  # Torch also finds a card that it has no kernels for, or that another process has taken.
        return torch.ones(1, device="cuda").device
    except RuntimeError as error:
        warn(f"Batches stay on the CPU, since torch cannot use the GPU: {gist_of(error)}")
        return torch.device("cpu")
