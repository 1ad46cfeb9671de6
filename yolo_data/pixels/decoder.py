"""Decoding a file on the host, into an upright image no larger than the output."""

from __future__ import annotations

import cv2
import numpy as np

from yolo_data.index import Index
from yolo_data.letterbox import fitted_wh
from yolo_data.pixels.shrink import shrink

_JPEG_START = b"\xff\xd8"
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
_TURNS = {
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
    def __init__(self, index: Index, image_size: int, channels: int) -> None:
        self.index, self.channels = index, channels
        # (N, 2). A small image stays as it is, since the warp enlarges it at no cost.
        fitted = fitted_wh(index.image_wh.astype(np.float64), image_size).astype(np.int64)
        self.stored_wh = np.minimum(index.image_wh, fitted)
        if (fitted < index.image_wh).any():  # Compile now, and not later on a thread.
            shrink(np.zeros((1, 1, 1), np.uint8), 1.0, 1.0, np.empty((1, 1, 1), np.uint8))

    def decode(self, image_id: int, out: np.ndarray) -> None:
        """Fill flat uint8 `out` with the (H, W, C) BGR or grey image, or raise UndecodableError."""
        swaps, step_y, step_x = _TURNS[self.index.orientations[image_id]]
        file_width, file_height = self.index.image_wh[image_id, :: -1 if swaps else 1].tolist()
        upright = out.reshape(*self.stored_wh[image_id, ::-1], self.channels)
        height, width = upright.shape[1::-1] if swaps else upright.shape[:2]

        data = self._read(image_id)
        spare = min(file_width / width, file_height / height) / _OVERSAMPLING
        reduction = next((k for k in (8, 4, 2) if k <= spare and data.startswith(_JPEG_START)), 1)
        image = _decoded(data, _FLAGS[self.channels][reduction])
        extent_x, extent_y = file_width / reduction, file_height / reduction
        if image.shape[:2] != (np.ceil(extent_y), np.ceil(extent_x)):
            raise UndecodableError("its size has changed since the dataset was scanned")
        if image.shape[:2] != (height, width):
            source, image = image, np.empty((height, width, self.channels), np.uint8)
            shrink(source, extent_x, extent_y, image)
        image = image[::step_y, ::step_x]
        upright[...] = image.transpose(1, 0, 2) if swaps else image

    def _read(self, image_id: int) -> bytes:
        try:
            with open(self.index.path(image_id), "rb", buffering=0) as file:
                return file.read()
        except OSError as error:
            raise UndecodableError(error.strerror) from None


def _decoded(data: bytes, flags: int) -> np.ndarray:
    # The index's orientation is the one rule: OpenCV's own differs by format and by version.
    try:
        image = cv2.imdecode(np.frombuffer(data, np.uint8), flags | cv2.IMREAD_IGNORE_ORIENTATION)
    except cv2.error as error:
        if error.code == cv2.Error.StsNoMem:
            raise
        image = None
    if image is None:
        raise UndecodableError("it is damaged or cut short")
    return np.atleast_3d(image)
