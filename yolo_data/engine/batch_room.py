"""Refusing a batch that cannot fit in the host's memory, before anything is made for it."""

from __future__ import annotations

import resource

import psutil
import torch

from yolo_data.batch.spec import BatchSpec, TaskSpec
from yolo_data.config import Settings
from yolo_data.devices.memory import OutOfMemoryError
from yolo_data.pixels.host_room import host_room

_SURELY_FITS = 2**28  # Below so many bytes, the host is not asked.
_MADE_ON_A_GPU = ("images", "masks")


def refuse_oversized_settings(settings: Settings, batch_size: int, device: torch.device) -> None:
    """Judge by the config alone, since reading the dataset may take minutes."""
    model, max_bbox = settings.model, settings.dataset.max_bbox_per_scale
    dtype = getattr(torch, model.image_dtype(device.type != "cpu"))
    shapes = (batch_size, model.input_channels, model.size, dtype, max_bbox)
    spec = BatchSpec(*shapes, is_training=False, task=TaskSpec.from_settings(settings, None))
    refuse_oversized_batch(spec, device)


def refuse_oversized_batch(spec: BatchSpec, device: torch.device) -> None:
    """A GPU refuses its own part of a batch when that is allocated."""
    sizes = {
        name: spec.batch_size * field.sample_bytes
        for name, field in spec.fields.items()
        if device.type != "cuda" or name not in _MADE_ON_A_GPU
    }
    total = sum(sizes.values())
    if total < _SURELY_FITS or total <= (room := min(host_room(), _address_room())):
        return
    largest = max(sizes, key=sizes.__getitem__)
    raise OutOfMemoryError(
        f"There is no room on cpu for a batch, which would take {total / 1e9:.3g} GB of the "
        f"{room / 1e9:.3g} GB that are left. Its {largest} have the shape "
        f"{spec.fields[largest].shape}. {remedy_for(largest)}"
    )


def remedy_for(field_name: str) -> str:
    if field_name == "images":
        return "Lower the batch size or model.image_size."
    if field_name == "masks":
        return "Raise dataset.mask_ratio, or lower dataset.max_bbox_per_scale or the batch size."
    return "Lower dataset.max_bbox_per_scale or the batch size."


def _address_room() -> float:
    """Return what `ulimit -v` leaves."""
    limit = resource.getrlimit(resource.RLIMIT_AS)[0]
    if limit == resource.RLIM_INFINITY:
        return float("inf")
    return float(max(limit - psutil.Process().memory_info().vms, 0))
