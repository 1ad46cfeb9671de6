"""Reading and decoding alone, which no loader without a pixel cache can beat."""

from __future__ import annotations

import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import cv2
import numpy as np
import simplejpeg

from harness.tables import usable_cores

_OVERSAMPLING = 1.5  # A loader decodes at no less than this many times the size that it keeps.


class Decoder:
    """Call it to read and decode every file once, on a thread for each core.

    simplejpeg takes the JPEGs, and OpenCV the others. Each thread reads and decodes into the same
    two buffers every time. A large JPEG is reduced as far as a loader of `image_size` reduces it.
    """

    def __init__(self, paths: list[Path], image_size: int | None = 640, threads: int = 0) -> None:
        self._threads = threads or usable_cores()
        sizes = [_decoded_wh(path, image_size) for path in paths]
        self._files = list(zip(map(str, paths), sizes))
        self._file_bytes = max(path.stat().st_size for path in paths)
        self._pixel_bytes = max((3 * wh[0] * wh[1] for wh in sizes if wh), default=0)
        self._buffers = threading.local()
        self._pool = ThreadPoolExecutor(self._threads, initializer=self._allocate)

    def __call__(self) -> None:
        files = iter(self._files)  # Shared, so that no thread idles while another has work left.
        list(self._pool.map(self._decode, [files] * self._threads))

    def _allocate(self) -> None:
        self._buffers.content = np.empty(self._file_bytes, np.uint8)
        self._buffers.pixels = np.empty(self._pixel_bytes, np.uint8)

    def _decode(self, files) -> None:
        content, pixels = self._buffers.content, self._buffers.pixels
        for path, wh in files:
            with open(path, "rb", buffering=0) as file:
                data = content[: file.readinto(content)]
            if wh:
                simplejpeg.decode_jpeg(
                    data, "BGR", min_width=wh[0], min_height=wh[1], buffer=pixels
                )
            else:
                cv2.imdecode(data, cv2.IMREAD_COLOR)


def _decoded_wh(path: Path, image_size: int | None) -> tuple[int, int] | None:
    """Give None for a file that is no JPEG."""
    content = path.read_bytes()
    if not simplejpeg.is_jpeg(content):
        return None
    height, width, *_ = simplejpeg.decode_jpeg_header(content)
    most = max(width, height) / image_size / _OVERSAMPLING if image_size else 1
    reduction = next((factor for factor in (8, 4, 2) if factor <= most), 1)
    return -(-width // reduction), -(-height // reduction)
