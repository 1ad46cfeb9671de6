"""Decoding a file on the host, into an upright image no larger than the output."""

from __future__ import annotations

import cv2
import numpy as np

from yolo_data.index import Index
from yolo_data.letterbox import OutputSize, fitted_wh
from yolo_data.pixels.shrink import shrink

JPEG_START, JPEG_END = b"\xff\xd8", b"\xff\xd9"
_FLAGS = {  # By channels, then by the factor that a JPEG is reduced by as it is decoded.
    1: {
        8: cv2.IMREAD_REDUCED_GRAYSCALE_8,
        4: cv2.IMREAD_REDUCED_GRAYSCALE_4,
        2: cv2.IMREAD_REDUCED_GRAYSCALE_2,
        1: cv2.IMREAD_GRAYSCALE,
    },
    3: {
        8: cv2.IMREAD_REDUCED_COLOR_8,
        4: cv2.IMREAD_REDUCED_COLOR_4,
        2: cv2.IMREAD_REDUCED_COLOR_2,
        1: cv2.IMREAD_COLOR,
    },
}
_OVERSAMPLING = 1.5  # Reduce no closer to the final size than this, or two filters add their blur.
# For each EXIF orientation: whether the file's rows are columns, then the steps along y and x.
TURNS = {
    1: (False, 1, 1),
    2: (False, 1, -1),
    3: (False, -1, -1),
    4: (False, -1, 1),
    5: (True, 1, 1),
    6: (True, -1, 1),
    7: (True, -1, -1),
    8: (True, 1, -1),
}


class UndecodableError(Exception):
    """A file that the scan accepted cannot be used now. The message is the reason."""


class HostDecoder:
    def __init__(self, index: Index, size: OutputSize, channels: int) -> None:
        self.index, self.size, self.channels = index, size, channels
        # (N, 2). A small image stays as it is, since the warp enlarges it at no cost.
        fitted = fitted_wh(index.image_wh, size)
        self.stored_wh = np.minimum(index.image_wh, fitted)
        self.stored_bytes = self.stored_wh.prod(axis=1) * channels
        if (fitted < index.image_wh).any():  # Compile now, and not later on a thread.
            shrink(np.zeros((1, 1, 1), np.uint8), 1.0, 1.0, np.empty((1, 1, 1), np.uint8))

    def decode(self, image_id: int, data: bytes, out: np.ndarray) -> None:
        """Fill flat uint8 `out` with the (H, W, C) BGR or grey image, or raise UndecodableError."""
        swaps = TURNS[self.index.orientations[image_id]][0]
        file_width, file_height = self.index.image_wh[image_id, :: -1 if swaps else 1].tolist()
        upright = out.reshape(*self.stored_wh[image_id, ::-1], self.channels)
        height, width = upright.shape[1::-1] if swaps else upright.shape[:2]

        spare = min(file_width / width, file_height / height) / _OVERSAMPLING
        reduction = next((k for k in (8, 4, 2) if k <= spare and data.startswith(JPEG_START)), 1)
        image = _decoded(data, _FLAGS[self.channels][reduction])
        extent_x, extent_y = file_width / reduction, file_height / reduction
        if image.shape[:2] != (np.ceil(extent_y), np.ceil(extent_x)):
            raise UndecodableError("its size has changed since the dataset was scanned")
        if image.shape[:2] != (height, width):
            source, image = image, np.empty((height, width, self.channels), np.uint8)
            shrink(source, extent_x, extent_y, image)
        upright[...] = self._turned(image_id, image)

    def whole_rgb(self, image_id: int) -> np.ndarray:
        """Return the upright (H, W, 3) image at its own size, or raise UndecodableError."""
        return self._turned(image_id, _decoded(self.read(image_id), cv2.IMREAD_COLOR))[..., ::-1]

    def read(self, image_id: int) -> bytes:
        try:
            with open(self.index.path(image_id), "rb", buffering=0) as file:
                return file.read()
        except OSError as error:
            raise UndecodableError(error.strerror) from None

    def _turned(self, image_id: int, image: np.ndarray) -> np.ndarray:
        swaps, step_y, step_x = TURNS[self.index.orientations[image_id]]
        image = image[::step_y, ::step_x]
        return image.transpose(1, 0, 2) if swaps else image


def _decoded(data: bytes, flags: int) -> np.ndarray:
    image = _by_opencv(data, flags)
    if image is None and data.startswith(JPEG_START):
        # Some cameras leave out the end marker. No pixel is missing if extra bytes change none.
        closed, padded = (_by_opencv(data + extra + JPEG_END, flags) for extra in (b"", b"Z" * 16))
        if closed is not None and padded is not None and np.array_equal(closed, padded):
            image = closed
    if image is None:
        raise UndecodableError("it is damaged, cut short or of an unsupported kind")
    return np.atleast_3d(image)


def _by_opencv(data: bytes, flags: int) -> np.ndarray | None:
    # The index's orientation is the one rule: OpenCV's own differs by format and by version.
    try:
        return cv2.imdecode(np.frombuffer(data, np.uint8), flags | cv2.IMREAD_IGNORE_ORIENTATION)
    except cv2.error as error:
        if error.code == cv2.Error.StsNoMem:
            raise
        return None
