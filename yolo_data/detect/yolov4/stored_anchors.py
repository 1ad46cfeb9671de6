"""The anchors that a checkpoint holds. Scaled-YOLOv4 stores them beside the weights."""

from __future__ import annotations

from typing import Any, Mapping

import torch
from torch import Tensor

from yolo_data.config import Settings
from yolo_data.errors import DataError, warn

_KEYS = [f"{level}{side}" for level in ("p3", "p4", "p5") for side in ("width", "height")]
_STRIDES = (8, 8, 16, 16, 32, 32)  # For each of those keys.
_MOST_ANCHORS = 64  # Of one head.
_ROUNDING = 0.005  # Of float16 and bfloat16.


def with_stored_anchors(settings: Settings, entries: Mapping[str, Any], path: str) -> Settings:
    """Take the anchors from a checkpoint's entries, unless the config states others."""
    if not entries:
        return settings
    configured = [getattr(settings.model.anchors, key) for key in _KEYS]
    # The network was decoded with `anchor_grid`, which is in pixels.
    in_pixels = _sides([value for name, value in entries.items() if name.endswith("anchor_grid")])
    if in_pixels is not None:
        if _agree(in_pixels, configured):
            return settings
        values = {f"model.anchors.{key}": tuple(row) for key, row in zip(_KEYS, _listed(in_pixels))}
        if settings.given.isdisjoint(values):
            return settings.changed(values)
        raise DataError(
            f"{path} was trained with other anchors than model.anchors, so its boxes would be "
            f"wrong. Leave those keys out, or set them to its own: {_described(in_pixels)}."
        )
    sides = _sides([value for name, value in entries.items() if name.endswith("anchors")])
    if sides is None:
        warn(
            f"{path} has entries such as {next(iter(entries))!r} that are not the anchors of three "
            "heads. See that model.anchors is as it was in training."
        )
        return settings
    scaled = sides * torch.tensor(_STRIDES)[:, None]
    if _agree(sides, configured) or _agree(scaled, configured):
        return settings
    raise DataError(
        f"{path} was trained with other anchors than model.anchors, so its boxes would be wrong. "
        f"If its own are in grid cells, as in YOLOv5, set {_described(scaled)}. If they are in "
        f"pixels, set {_described(sides)}."
    )


def _sides(values: list[Any]) -> Tensor | None:
    """Return a row for each of the six keys, from one tensor or from one for each head."""
    if not values or not all(map(_may_hold_anchors, values)):
        return None
    flat = torch.cat([value.detach().double().flatten() for value in values])
    if len(flat) % 6 or not (flat.isfinite() & (flat > 0)).all():
        return None
    return flat.reshape(3, -1, 2).transpose(1, 2).reshape(6, -1)


def _may_hold_anchors(value: Any) -> bool:
    if not isinstance(value, Tensor) or value.layout != torch.strided or value.is_meta:
        return False
    return value.shape[-1:] == (2,) and 0 < value.numel() <= 6 * _MOST_ANCHORS


def _agree(sides: Tensor, configured: list[Any]) -> bool:
    if any(len(row) != sides.shape[1] for row in configured):
        return False
    return torch.allclose(sides, sides.new_tensor(configured), rtol=_ROUNDING)


def _listed(sides: Tensor) -> list[list[float]]:
    return [[round(side, 4) for side in row] for row in sides.tolist()]


def _described(sides: Tensor) -> str:
    return ", ".join(f"{key} {row}" for key, row in zip(_KEYS, _listed(sides)))
