"""Loading a checkpoint's weights and anchors.

Weights are matched by position, since their names differ between the programs that write them.
"""

from __future__ import annotations

import os
import pickle
import tarfile
from typing import Any, Mapping

import torch
from torch import Tensor

from yolo_data.config import Config, Settings, settings_of
from yolo_data.detect.yolov4.model import Yolov4P5
from yolo_data.detect.yolov4.tensor_files import load_tensors
from yolo_data.errors import DataError, warn
from yolo_data.storage.drive import refuse_special_file
from yolo_data.storage.paths import StrPath

_FIRST_SAFE_TORCH = "2.10"  # In earlier ones, a file can get past `weights_only` and run code.
# By the number of a checkpoint's entries, which also depends on how far it is fused.
_NORMALIZATION_BY_COUNT = {941: "batch", 361: "batch", 346: "batch", 476: "group"}
_KEYS = [f"{level}{side}" for level in ("p3", "p4", "p5") for side in ("width", "height")]
_STRIDE_OF_KEY = (8, 8, 16, 16, 32, 32)  # For each of those keys.
_MOST_ANCHORS = 64  # Of one head.
_ROUNDING = 0.005  # Of float16 and bfloat16.


def load_model(cfg: Config, weights: StrPath) -> Yolov4P5:
    """Return the model in `eval()` with the weights of a file, fused as far as the file is.

    The anchors are the file's own, if it has them and the config states none.
    Raises DataError if the file is not a flat dict of tensors, or does not fit the config.
    """
    path = os.path.expanduser(weights)
    entries, anchors = _read(path)
    settings = _with_stored_anchors(settings_of(cfg), anchors, path)
    model = Yolov4P5(settings).eval()
    misfits = []
    for fuse_all_layers in (None, False, True):  # Not fused, partly fused, and fully fused.
        if fuse_all_layers is not None:
            model.optimize_for_inference(fuse_all_layers)
        expected = model.state_dict()
        position = _fitting_count(entries, expected)
        if position == len(expected):
            break
        misfits.append((position, _describe_misfit(entries, expected, position, settings)))
    else:
        _, furthest = max(misfits, key=lambda misfit: misfit[0])
        raise DataError(f"{path} does not fit YOLOv4-P5: {furthest}")
    if surplus := list(entries)[len(expected) :]:
        warn(
            f"{path} has {len(entries)} entries, and the model takes {len(expected)}. "
            f"Those from {surplus[0]!r} on are not used."
        )
    model.load_state_dict(dict(zip(expected, entries.values())))
    for name, value in zip(entries, model.state_dict().values()):
        if not value.sum().isfinite():
            raise DataError(f"{path}: {name!r} holds values that are not finite.")
    return model


def _load_file(path: str) -> Any:
    refuse_special_file(path)
    try:
        if not tarfile.is_tarfile(path):
            if torch.__version__ < _FIRST_SAFE_TORCH:  # It compares as a version, not as text.
                return load_tensors(path)
            return torch.load(path, map_location="cpu", weights_only=True)
    except (FileNotFoundError, IsADirectoryError, PermissionError) as error:
        raise DataError(f"Cannot read {path}: {error.strerror}.") from None
    except pickle.UnpicklingError:
        raise DataError(
            f"{path} is not a checkpoint of tensors alone. If it is a download, see that it is "
            "not a web page or a Git LFS pointer. Other objects could run code, so write it "
            "with torch.save(model.state_dict(), path)."
        ) from None
    except Exception:  # What torch raises depends on where the bytes stop making sense.
        raise DataError(f"{path} is cut short, or was not written by torch.save.") from None
    raise DataError(f"{path} is an archive. Unpack it, and name the .pt file inside.")


def _read(path: str) -> tuple[dict[str, Tensor], dict[str, Any]]:
    """Return the weights, and the entries about anchors."""
    content = _load_file(path)
    if not isinstance(content, Mapping):
        raise DataError(f"{path} holds a {type(content).__name__}, not a dict of tensors.")
    entries = {str(name): value for name, value in content.items() if "anchor" not in str(name)}
    for name, value in entries.items():
        if not _is_plain_tensor(value):
            raise DataError(
                f"{path} must be a flat dict of plain tensors, but {name!r} is of the type "
                f"{type(value).__name__}. Save the model's state_dict() alone."
            )
    return entries, {str(name): value for name, value in content.items() if "anchor" in str(name)}


def _fitting_count(entries: Mapping[str, Tensor], expected: Mapping[str, Tensor]) -> int:
    """Count the entries before the first that does not fit."""
    fits = [
        given.shape == wanted.shape and (given.is_floating_point() or not wanted.ndim)
        for given, wanted in zip(entries.values(), expected.values())
    ]
    return [*fits, False].index(False)


def _describe_misfit(
    entries: Mapping[str, Tensor], expected: Mapping[str, Tensor], position: int, settings: Settings
) -> str:
    """Say how the entry at `position` differs from the model's, and what to set."""
    key, wanted = list(expected.items())[position]
    if position == len(entries):
        return f"it ends after {position} of {len(expected)} entries, before {key}."
    name, given = list(entries.items())[position]
    normalization = _NORMALIZATION_BY_COUNT.get(len(entries), settings.model.normalization)
    if normalization != settings.model.normalization:
        remedy = f"It has {len(entries)} entries, so set model.normalization to {normalization}."
    elif key.startswith("head"):
        remedy = "Set model.n_classes and model.anchors as they were in training."
    elif position == 0 and given.ndim == 4 and given.shape[1] != wanted.shape[1]:
        remedy = "Set model.input_channels as it was in training."
    else:
        remedy = "Entries are matched by position, so they must be in the model's order."
    return (
        f"entry {position + 1}, {name!r}, is {_described(given)}, "
        f"where {key} is {_described(wanted)}. {remedy}"
    )


def _described(tensor: Tensor) -> str:
    return f"{str(tensor.dtype).partition('.')[2]} {list(tensor.shape)}"


def _with_stored_anchors(settings: Settings, entries: Mapping[str, Any], path: str) -> Settings:
    """Take the anchors from a checkpoint's entries, unless the config states others."""
    if not entries:
        return settings
    configured = [getattr(settings.model.anchors, key) for key in _KEYS]
    # The network was decoded with `anchor_grid`, which is in pixels.
    in_pixels = _anchor_table(entries, "anchor_grid")
    if in_pixels is not None:
        if _agree(in_pixels, configured):
            return settings
        values = {f"model.anchors.{key}": tuple(row) for key, row in zip(_KEYS, _listed(in_pixels))}
        if settings.given.isdisjoint(values):
            return settings.changed(values)
        raise DataError(
            f"{path} was trained with other anchors than model.anchors, so its boxes would be "
            f"wrong. Leave those keys out, or set them to its own: {_as_keys(in_pixels)}."
        )
    sides = _anchor_table(entries, "anchors")
    if sides is None:
        warn(
            f"{path} has entries such as {next(iter(entries))!r} that are not the anchors of three "
            "heads. See that model.anchors is as it was in training."
        )
        return settings
    scaled = sides * torch.tensor(_STRIDE_OF_KEY)[:, None]
    if _agree(sides, configured) or _agree(scaled, configured):
        return settings
    raise DataError(
        f"{path} was trained with other anchors than model.anchors, so its boxes would be wrong. "
        f"If its own are in grid cells, as in YOLOv5, set {_as_keys(scaled)}. If they are in "
        f"pixels, set {_as_keys(sides)}."
    )


def _anchor_table(entries: Mapping[str, Any], suffix: str) -> Tensor | None:
    """Return a row for each of the six keys, from one tensor or from one for each head."""
    values = [value for name, value in entries.items() if name.endswith(suffix)]
    if not values or not all(map(_is_plain_tensor, values)):
        return None
    if not all(wh.shape[-1:] == (2,) and 0 < wh.numel() <= 6 * _MOST_ANCHORS for wh in values):
        return None
    flat = torch.cat([value.detach().double().flatten() for value in values])
    if len(flat) % 6 or not (flat.isfinite() & (flat > 0)).all():
        return None
    return flat.reshape(3, -1, 2).transpose(1, 2).reshape(6, -1)


def _is_plain_tensor(value: Any) -> bool:
    return isinstance(value, Tensor) and value.layout == torch.strided and not value.is_meta


def _agree(sides: Tensor, configured: list[Any]) -> bool:
    if any(len(row) != sides.shape[1] for row in configured):
        return False
    return torch.allclose(sides, sides.new_tensor(configured), rtol=_ROUNDING)


def _listed(sides: Tensor) -> list[list[float]]:
    return [[round(side, 4) for side in row] for row in sides.tolist()]


def _as_keys(sides: Tensor) -> str:
    return ", ".join(f"{key} {row}" for key, row in zip(_KEYS, _listed(sides)))
