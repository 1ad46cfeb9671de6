"""Decoding groups of JPEGs on the GPU, into the same form as on the host."""

from __future__ import annotations

import os
from collections import deque
from queue import SimpleQueue
from typing import Sequence

import numpy as np

from yolo_data.errors import warn
from yolo_data.lanes import LAUNCH_LOCK, Lane
from yolo_data.pixels.decoder import JPEG_END, JPEG_START, TURNS, HostDecoder, UndecodableError
from yolo_data.pixels.nvidia_codec import Decoded, NvidiaCodec
from yolo_data.pixels.pool import Vacancy

PIXELS_PER_PROGRAM = 1024
_CODECS = 2  # One alone leaves the hardware idle while it parses.
_GROUP_BYTES = 400_000_000  # Of full-size images, which wait on the GPU to be shrunk.
_JPEG_SUFFIXES = (".jpg", ".jpeg", ".jfif", ".mpo")
_START_OF_SCAN = b"\xff\xda"


class GpuDecoder:
    """Whatever it does not decode, it gives back for the host decoder to decode or to report."""

    group_size = 256  # The hardware engine is fast only on large groups.
    groups_at_once = _CODECS + 1  # So that one group's files are read while the others decode.

    def __init__(self, host: HostDecoder, lane: Lane) -> None:
        from yolo_data.pixels.gpu_kernel import place_images  # Triton is slow to load.

        self._host, self._lane, self._kernel = host, lane, place_images
        self._full_bytes = host.index.image_wh.prod(axis=1) * host.channels
        self._has_warned = False
        self._codecs: SimpleQueue[NvidiaCodec] = SimpleQueue()
        for _ in range(_CODECS):
            self._codecs.put(NvidiaCodec(lane.device, host.channels))

    @property
    def slots_wanted(self) -> int:
        """Count the slots that keep every codec supplied with a whole group."""
        return _CODECS * min(self.group_size, _GROUP_BYTES // int(self._host.stored_bytes.max()))

    def suits(self, image_id: int) -> bool:
        is_jpeg = os.path.splitext(self._host.index.path(image_id))[1].lower() in _JPEG_SUFFIXES
        return is_jpeg and self._full_bytes.item(image_id) <= _GROUP_BYTES

    def take_group(self, waiting: deque[Vacancy]) -> list[Vacancy]:
        group: list[Vacancy] = []
        room = _GROUP_BYTES
        while waiting and len(group) < self.group_size:
            room -= self._full_bytes.item(waiting[0].image_id)
            if room < 0:
                break
            group.append(waiting.popleft())
        return group

    def read(self, group: Sequence[Vacancy]) -> dict[int, bytes]:
        """Return the files that are whole JPEGs, by their position in `group`."""
        files = {}
        for position, vacancy in enumerate(group):
            try:
                data = self._host.read(vacancy.image_id)
            except UndecodableError:
                continue
            if is_whole_jpeg(data):
                files[position] = data
        return files

    def decode(self, group: Sequence[Vacancy], files: dict[int, bytes]) -> set[int]:
        """Fill what can be filled of `group`, and return those positions."""
        codec = self._codecs.get()
        try:
            images = dict(zip(files, codec.decode(list(files.values())))) if files else {}
        except (RuntimeError, MemoryError) as error:  # It allocates outside torch, and may fail to.
            if not self._has_warned:
                self._has_warned = True
                warn(f"nvImageCodec failed, so some images are decoded on the host: {error}")
            return set()
        finally:
            self._codecs.put(codec)
        rows = {
            position: row
            for position, image in images.items()
            if image and (row := self._table_row(group[position], image))
        }
        if rows:
            self._place(np.array(list(rows.values()), np.int64))
            # `images` are freed on return, and the hardware engine may be given their memory at
            # once, whatever is still queued on a stream.
            self._lane.wait()
        return set(rows)

    def close(self) -> None:
        """Drop the codecs, which have threads and buffers of their own."""
        while not self._codecs.empty():
            self._codecs.get()

    def _table_row(self, vacancy: Vacancy, image: Decoded) -> tuple[int, ...] | None:
        """Express the turn to upright as a first byte and two strides."""
        index, channels, image_id = self._host.index, self._host.channels, vacancy.image_id
        swaps, step_y, step_x = TURNS[index.orientations.item(image_id)]
        width, height = index.image_wh[image_id].tolist()
        file_width, file_height = (height, width) if swaps else (width, height)
        if image.shape != (file_height, file_width, channels):
            return None
        row_bytes = file_width * channels
        first = image.address + (step_y < 0) * (file_height - 1) * row_bytes
        first += (step_x < 0) * (row_bytes - channels)
        strides = (step_x * channels, step_y * row_bytes)[:: -1 if swaps else 1]
        stored_wh = self._host.stored_wh[image_id].tolist()
        return (first, *strides, width, height, vacancy.address, *stored_wh)

    def _place(self, table: np.ndarray) -> None:
        most_pixels = int((table[:, -2] * table[:, -1]).max())
        kernel = self._kernel[(-(-most_pixels // PIXELS_PER_PROGRAM), len(table))]
        on_device = self._lane.upload(table)
        with LAUNCH_LOCK:
            kernel(on_device, self._host.channels, PIXELS_PER_PROGRAM)


def is_whole_jpeg(data: bytes) -> bool:
    """The GPU's decoders make a picture of a file that is cut short, and report nothing."""
    return data.startswith(JPEG_START) and (
        data.endswith(JPEG_END) or data.rfind(JPEG_END) > data.rfind(_START_OF_SCAN)
    )
