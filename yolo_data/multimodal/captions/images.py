"""Decoding, converting and resizing, with the filters that Detectron2's models were trained on."""

from __future__ import annotations

import io
from dataclasses import dataclass
from typing import Any, Callable, Mapping

import numpy as np
import torch
from PIL import ExifTags, Image, UnidentifiedImageError

from yolo_data.errors import DataError
from yolo_data.imaging.orientation import TURNS
from yolo_data.multimodal.tensors import tensor_from
from yolo_data.support.arguments import whole_number
from yolo_data.support.wording import quoted

Transform = Callable[[np.ndarray], np.ndarray]  # From (H, W, C) to (H, W, C).
# Pillow decodes EPS by running it in Ghostscript, and an IPTC file may hold EPS.
_PROGRAM_FORMATS = ("EPS", "IPTC")
_DEEP_MODES = ("I", "F")
_YUV = "YUV-BT.601"
_YUV_FROM_RGB = np.array(
    [[0.299, 0.587, 0.114], [-0.14713, -0.28886, 0.436], [0.615, -0.51499, -0.10001]]
)


def get_image(inp: bytes) -> Image.Image:
    """Open an encoded image."""
    try:
        image = Image.open(io.BytesIO(inp))
    except UnidentifiedImageError:  # Pillow's message names only the buffer's address.
        raise UnidentifiedImageError("its bytes are in no known image format") from None
    if image.format in _PROGRAM_FORMATS:
        raise UnidentifiedImageError(f"it is {image.format}, which can run code. Save it as PNG")
    return image


def checked_format(image_format: str | None) -> str | None:
    if image_format not in (None, "BGR", _YUV, *Image.MODES):
        raise DataError(
            f"image_format must be a Pillow mode, 'BGR', {_YUV!r} or None, "
            f"not {quoted(image_format)}."
        )
    return image_format


def upright_pixels(image: Image.Image, image_format: str | None) -> np.ndarray:
    """Return (H, W, C) pixels."""
    image.load()
    try:
        turn = TURNS[image.getexif().get(ExifTags.Base.Orientation, 1)]
    except Exception:  # Pillow has no single error for damaged EXIF, and the pixels are still good.
        turn = TURNS[1]
    if turn.step_x < 0:
        image = image.transpose(Image.Transpose.FLIP_LEFT_RIGHT)
    if turn.step_y < 0:
        image = image.transpose(Image.Transpose.FLIP_TOP_BOTTOM)
    if turn.swaps_axes:
        image = image.transpose(Image.Transpose.TRANSPOSE)
    mode = "RGB" if image_format in ("BGR", _YUV) else image_format or image.mode
    _check_depth(image, mode)
    image = image if mode == image.mode else image.convert(mode)
    # torch cannot resize bool or uint16.
    if mode == "1":
        image = image.convert("L")
    elif mode.startswith("I;"):
        image = image.convert("I")
    pixels = np.atleast_3d(np.array(image))
    if image_format == _YUV:
        return pixels / 255 @ _YUV_FROM_RGB.T
    return pixels[:, :, ::-1] if image_format == "BGR" else pixels


def _check_depth(image: Image.Image, mode: str) -> None:
    """Pillow clips deep values to 8 bits, which would leave a 16-bit image white."""
    if image.mode.startswith(_DEEP_MODES) and not mode.startswith(_DEEP_MODES):
        pixels = np.asarray(image)
        if pixels.min() < 0 or pixels.max() > 255 or (pixels % 1).any():
            raise DataError(
                f"its values from {pixels.min():g} to {pixels.max():g} do not fit the 8 bits of "
                f"{mode}. Set image_format to None, or store the image in 8 bits"
            )


def build_transform_gen(cfg: Mapping[str, Any], is_train: bool) -> list[Transform]:
    """Return one transform, which stretches to a square of side `INPUT.IMAGE_SIZE`."""
    return [_Resize(whole_number("INPUT.IMAGE_SIZE", setting(cfg, "INPUT.IMAGE_SIZE"), 1))]


def setting(cfg: Mapping[str, Any], key: str) -> Any:
    value = cfg
    for name in key.split("."):
        if not isinstance(value, Mapping) or name not in value:
            raise DataError(f"The config has no key {key}.")
        value = value[name]
    return value


@dataclass(frozen=True)
class _Resize:
    side: int

    def __call__(self, pixels: np.ndarray) -> np.ndarray:
        size, shape = (self.side, self.side), (self.side, self.side, *pixels.shape[2:])
        if pixels.dtype == np.uint8:
            image = Image.fromarray(pixels[:, :, 0] if pixels.shape[2:] == (1,) else pixels)
            return np.array(image.resize(size, Image.Resampling.BILINEAR)).reshape(shape)
        planes = tensor_from(np.atleast_3d(pixels)).permute(2, 0, 1)[None]
        planes = planes if planes.is_floating_point() else planes.double()
        resized = torch.nn.functional.interpolate(
            planes, size, mode="bilinear", align_corners=False
        )
        return resized[0].permute(1, 2, 0).numpy().astype(pixels.dtype).reshape(shape)
