"""Turning whatever a record calls its image into the bytes of an image file."""

from __future__ import annotations

import contextlib
import errno
import io
import os
from dataclasses import dataclass
from typing import Any, Callable, Mapping, Sequence

import cv2
import numpy as np
from PIL import Image, ImageOps

from yolo_data.errors import DataError
from yolo_data.imaging.decoding import raw_pixels
from yolo_data.imaging.headers import read_header
from yolo_data.imaging.orientation import turned_upright
from yolo_data.redaction import redacted_cause
from yolo_data.storage.files import Storage
from yolo_data.storage.paths import Link, dataset_path, is_http, is_url
from yolo_data.storage.retries import damage_error
from yolo_data.support import limits
from yolo_data.support.imports import import_extra, is_tensor
from yolo_data.support.wording import quoted

_PIXEL_TYPES = (np.uint8, np.uint16, np.int16, np.float32)
_NETWORK_WORDS = ("connectionerror", "connecterror", "timeout", "gaierror")


@dataclass(frozen=True, eq=False, repr=False)
class Records:
    """A Container, in which an image's offset is its record's position."""

    images: Sequence[Any]  # As `normalise_image` gives them.
    stated_sizes: Mapping[int, tuple[int, int]]  # Of the images that have never been read.

    def read(self, offsets: Sequence[int], lengths: Sequence[int], storage: Storage) -> list[bytes]:
        return [self._read(storage, position) for position in offsets]

    def is_fixed(self, offset: int) -> bool:
        """A function or an array may give other pixels each time."""
        return isinstance(self.images[offset], str) and offset not in self.stated_sizes

    def _read(self, storage: Storage, position: int) -> bytes:
        content = read_image(storage, self.images[position], position, is_known=True)
        stated = self.stated_sizes.get(position)
        header = read_header(io.BytesIO(content)) if stated else None
        if not stated or not header:
            return content
        if (header.width, header.height) != stated:
            sizes = f"{header.width}x{header.height}, and its record says {stated[0]}x{stated[1]}"
            raise damage_error(f"it is {sizes}")
        if header.orientation == 1:
            return content
        # The index could not know that EXIF turns it, so that is done here.
        if (pixels := raw_pixels(content)) is None:
            return b""
        return _encode(turned_upright(pixels, header.orientation), position)


def normalise_image(image: Any) -> Any:
    """Make a path absolute, and unwrap an image that Hugging Face's `datasets` has not decoded."""
    if isinstance(image, Mapping) and image.keys() & {"bytes", "path"}:
        image = image.get("bytes") or image.get("path")
    if not isinstance(image, (str, os.PathLike)):
        return image
    path = os.fsdecode(image)
    if is_url(path) and not path.startswith("file:"):
        return Link(path) if is_http(path) else path
    return dataset_path(os.path.expanduser(path))


def snapshot(image: Any, position: int) -> Any:
    """Copy an image that is in memory, since a stream may reuse or close what it has yielded."""
    if is_tensor(image) or isinstance(image, (np.ndarray, bytearray, memoryview, Image.Image)):
        with contextlib.suppress(OSError):  # Reading the record then notes the damage.
            return _encode(image, position)
    return image


def read_image(storage: Storage, image: Any, position: int, is_known: bool) -> bytes:
    """Return a record's image as the bytes of a file. `is_known` says that it has been indexed.

    Raises a lasting OSError for a file that cannot be had, and DataError for a wrong value.
    """
    if callable(image):
        name = f"the image of record {position}"
        image = normalise_image(storage.retrier.run(name, call_user_code, image, position))
    if isinstance(image, str):
        return storage.read(image, is_known=is_known)
    return _encode(image, position)


def _encode(image: Any, position: int) -> bytes:
    """Return bytes as they are, and pixels in the file format that is quickest to read again."""
    if isinstance(image, (bytes, bytearray, memoryview)):
        return bytes(image)
    pixels = _pixels_of(image)
    if pixels is None:
        is_array = hasattr(image, "dtype")
        found = f"{image.dtype} of shape {tuple(image.shape)}" if is_array else quoted(image)
        raise DataError(
            f"The image of record {position} is {found}. It must be a path, a URL, bytes, a PIL "
            "image, an array of (H, W) or (H, W, C) with red first, a tensor of (C, H, W), or a "
            f"function that returns one of these. C is at most {limits.BANDS}, and pixels are "
            "uint8, uint16, int16 or float32."
        )
    channels = pixels.shape[2]
    if pixels.dtype != np.uint8 or channels not in (1, 3, 4):
        return _encode_tiff(pixels)
    if channels == 4:
        bgra = cv2.cvtColor(pixels, cv2.COLOR_RGBA2BGRA)
        return bytes(cv2.imencode(".png", bgra, [cv2.IMWRITE_PNG_COMPRESSION, 0])[1])
    if channels == 3:
        pixels = cv2.cvtColor(pixels, cv2.COLOR_RGB2BGR)
    # A bitmap costs one copy each way, and spares every later stage a second kind of image.
    return bytes(cv2.imencode(".bmp", pixels)[1])


def call_user_code(function: Callable[[], Any], position: int) -> Any:
    """Call `function`. Only an error of the network or the drive is worth trying again."""
    try:
        return function()
    except Exception as error:
        if _is_network_error(error):
            raise OSError(errno.EIO, type(error).__name__) from redacted_cause(error)
        if isinstance(error, OSError) and error.errno:
            raise
        # Its text may hold a password outside any URL, so only the traceback has that.
        problem = f"Getting record {position} raised {type(error).__name__}."
        raise DataError(problem) from redacted_cause(error)


def _is_network_error(error: BaseException) -> bool:
    """Each client library has its errors, which have a telling name or wrap the socket's."""
    causes = (error, error.__cause__, getattr(error, "reason", None))
    names = " ".join(kind.__name__.lower() for cause in causes for kind in type(cause).__mro__)
    return any(word in names for word in _NETWORK_WORDS)


def _pixels_of(image: Any) -> np.ndarray | None:
    """Return (H, W, C) pixels, or None if `image` is not such an image."""
    if isinstance(image, Image.Image):
        image = ImageOps.exif_transpose(image)  # As for the file that it was opened from.
        is_deep = image.mode[0] in "IF"  # Pillow would clip it.
        image = np.asarray(image if is_deep or image.mode == "L" else image.convert("RGB"))
    elif is_tensor(image) and str(image.dtype) != "torch.bfloat16":
        image = image.detach().cpu().numpy()
        if image.ndim == 3 and len(image) <= limits.BANDS:
            image = image.transpose(1, 2, 0)
    if not (isinstance(image, np.ndarray) and image.dtype in _PIXEL_TYPES and image.ndim in (2, 3)):
        return None
    pixels = np.ascontiguousarray(np.atleast_3d(image))
    return pixels if pixels.size and pixels.shape[2] <= limits.BANDS else None


def _encode_tiff(pixels: np.ndarray) -> bytes:
    file, is_grey = io.BytesIO(), pixels.shape[2] == 1
    options = {"photometric": "minisblack", "planarconfig": None if is_grey else "contig"}
    import_extra("tifffile", "tiff").imwrite(file, pixels[..., 0] if is_grey else pixels, **options)
    return file.getvalue()
