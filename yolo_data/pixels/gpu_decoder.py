"""Decoding groups of JPEGs on the GPU, into the same form as on the host."""

from __future__ import annotations

import itertools
import math
from queue import SimpleQueue

import numpy as np
import simplejpeg

from yolo_data.devices.allocation import allocating
from yolo_data.devices.lanes import LAUNCH_LOCK, Lane
from yolo_data.devices.obstacles import gist_of
from yolo_data.errors import warn
from yolo_data.index.headers import TURNS
from yolo_data.pixels.decoder import HostDecoder
from yolo_data.pixels.files import FileContents, FileReader
from yolo_data.pixels.jpeg_markers import whole_jpegs
from yolo_data.pixels.nvidia_codec import NvidiaCodec
from yolo_data.pixels.staging import Staging, cells_for

PIXELS_PER_PROGRAM = 1024
_CODECS = 2  # One alone leaves the hardware idle while it parses.
_LEAST_THREADS = 2  # For each codec.
_GROUP_BYTES = 400_000_000  # Of full-size images, which wait on the GPU to be shrunk.
_TOLERATED_REFUSALS = 0.1  # A share of the whole JPEGs. A few odd files cost no speed.
_TRIAL_SIDE, _TRIAL_TOLERANCE = 64, 4  # Pixels, and levels.
_JPEG_ENDINGS = (b".jpg", b"jpeg", b"jfif", b".mpo")
_TURNS = np.array([TURNS[1], *(TURNS[orientation] for orientation in range(1, 9))])


class GpuDecoder:
    """Whatever it does not decode, it gives back for the host decoder to decode or to report."""

    name = "nvImageCodec"
    group_size = 256  # The hardware engine is fast only on large groups.
    groups_at_once = _CODECS + 1  # So that one group's files are read while the others decode.

    def __init__(self, host: HostDecoder, lane: Lane, threads: int, block_size: int) -> None:
        """Raises ImportError without the library, and RuntimeError if it does not work."""
        from yolo_data.pixels.gpu_kernel import place_images  # Triton is slow to load.

        self._host, self._lane, self._kernel = host, lane, place_images
        self._given = self._refused = 0
        self._has_warned = False
        full_bytes = host.index.image_wh.prod(axis=1) * host.channels
        self.suits = suits_gpu(host)
        self.reader = FileReader(host.index, largest_kept=math.inf)  # A group is bounded.
        # A small block, or a dataset that is a fraction of one, asks for less memory here too.
        self._most_images = min(block_size, 4 * len(host.index))
        usual_length = min(self.group_size, self._most_images)
        cells = cells_for(full_bytes[self.suits], usual_length, _GROUP_BYTES)
        self._cell_bytes, self._cell_count = cells
        self._cells_needed = -(-full_bytes // self._cell_bytes)
        whole_jpegs(np.empty(0, np.uint8), np.zeros(1, np.int64), np.empty((0, 2), np.int64))
        with lane.visiting():
            own_threads = max(threads // _CODECS, _LEAST_THREADS)
            self._codecs = [
                NvidiaCodec(lane.device, host.channels, own_threads) for _ in range(_CODECS)
            ]
            for codec in self._codecs:
                self._try_out(codec)

    @property
    def slots_wanted(self) -> int:
        """Count the slots that keep every codec supplied with a whole group."""
        length = min(self.group_size, _GROUP_BYTES // int(self._host.stored_bytes.max()))
        return min(_CODECS * length, self._most_images)

    @property
    def staging_bytes(self) -> int:
        return _CODECS * self._cell_count * self._cell_bytes

    def new_stagings(self) -> SimpleQueue[Staging]:
        """Return the memory that `decode` needs. The caller owns it, so an idle loader has none."""
        remedy = "Set dataset.gpu_decode to false to decode on the host."
        with allocating("decoding JPEGs", self.staging_bytes, self._lane.device, remedy):
            memory = self._lane.allocate(self.staging_bytes)
        stagings: SimpleQueue[Staging] = SimpleQueue()
        for codec, part in zip(self._codecs, memory.view(_CODECS, -1)):
            stagings.put(Staging(codec, part, self._cell_bytes))
        return stagings

    def group_length(self, image_ids: np.ndarray) -> int:
        """Say how many of the first images make one group."""
        cells = np.cumsum(self._cells_needed[image_ids[: self.group_size]])
        return int(np.searchsorted(cells, self._cell_count, side="right"))

    def decode(
        self,
        image_ids: np.ndarray,
        files: FileContents,
        addresses: np.ndarray,
        stagings: SimpleQueue[Staging],
    ) -> np.ndarray:
        """Fill the places at (n,) `addresses`, and return a mask of those that were filled."""
        index = self._host.index
        turns, upright_wh = _TURNS[index.orientations[image_ids]], index.image_wh[image_ids]
        file_wh = np.where(turns[:, :1], upright_wh[:, ::-1], upright_wh)
        is_filled = whole_jpegs(*files, file_wh)
        if not is_filled.any():
            return is_filled
        whole = list(itertools.compress(files.each(), is_filled.tolist()))
        sources = np.zeros(len(image_ids), np.int64)
        staging, reason = stagings.get(), "It gave no image for them."
        try:
            self._lane.wait()  # Until the last group has been moved out of the staging memory.
            try:
                sources[is_filled] = staging.decode(whole, self._cells_needed[image_ids[is_filled]])
            except (RuntimeError, MemoryError, ValueError) as error:
                reason = f"It said: {gist_of(error)}"
            is_filled = sources > 0
            if is_filled.any():
                walks = _upright_walks(sources, file_wh, turns, self._host.channels)
                columns = (walks, upright_wh, addresses, self._host.stored_wh[image_ids])
                self._place(np.column_stack(columns)[is_filled])
        finally:
            stagings.put(staging)
        self._count(len(whole), len(whole) - int(is_filled.sum()), reason)
        return is_filled

    def close(self) -> None:
        """Drop the codecs, which have threads and buffers of their own."""
        self._codecs = []
        self.reader.free_memory()

    def _try_out(self, codec: NvidiaCodec) -> None:
        """Decode a whole group of a known picture, and raise RuntimeError unless it comes out.

        A codec also takes the size of its first group as the most that its JPEG engine is ever
        given. The rest of a larger one would go to a slower backend, with other rounding.
        """
        side, channels = _TRIAL_SIDE, self._host.channels
        ramp = np.arange(side, dtype=np.uint8) * 4
        picture = np.dstack(np.broadcast_arrays(ramp, ramp[:, None], ramp[::-1]))
        file = np.frombuffer(simplejpeg.encode_jpeg(picture, 95), np.uint8).copy()
        expected = simplejpeg.decode_jpeg(file, "BGR" if channels == 3 else "GRAY")
        memory = self._lane.allocate(self.group_size * expected.size)
        placed = self._lane.allocate(expected.size)
        self._lane.wait()
        staging = Staging(codec, memory, expected.size)
        sources = staging.decode([file] * self.group_size, np.ones(self.group_size, np.int64))
        if not sources.all():
            raise RuntimeError("it decodes no JPEG")
        row = (sources[-1], channels, side * channels, side, side, placed.data_ptr(), side, side)
        self._place(np.array([row], np.int64))
        if np.abs(placed.cpu().numpy().astype(int) - expected.ravel()).max() > _TRIAL_TOLERANCE:
            raise RuntimeError("it decodes a JPEG wrongly")

    def _place(self, table: np.ndarray) -> None:
        most_pixels = int((table[:, -2] * table[:, -1]).max())
        kernel = self._kernel[(-(-most_pixels // PIXELS_PER_PROGRAM), len(table))]
        on_device = self._lane.upload(table)
        with LAUNCH_LOCK:
            kernel(on_device, self._host.channels, PIXELS_PER_PROGRAM)

    def _count(self, given: int, refused: int, reason: str) -> None:
        self._given += given
        self._refused += refused
        if self._refused > _TOLERATED_REFUSALS * self._given and not self._has_warned:
            self._has_warned = True
            warn(
                f"nvImageCodec failed on {self._refused} of {self._given} JPEGs, so the host "
                f"decodes those, which is slower. {reason} A full GPU is the usual cause. This "
                "warning is given once. yolo-data bench reports the share that the GPU decodes."
            )


def suits_gpu(host: HostDecoder) -> np.ndarray:
    """Return an (N,) mask of the images that are named as JPEGs, fit, and are not tiles."""
    index = host.index
    places = (index.path_offsets[1:, None] - [4, 3, 2, 1]).clip(min=0)
    is_named = np.isin((index.path_bytes[places] | 0x20).view("S4").ravel(), _JPEG_ENDINGS)
    fits = index.image_wh.prod(axis=1) * host.channels <= _GROUP_BYTES
    return np.asarray(is_named & fits & ~host.is_cut)


def _upright_walks(
    addresses: np.ndarray, file_wh: np.ndarray, turns: np.ndarray, channels: int
) -> np.ndarray:
    """Express each turn to upright as (n, 3): a first byte, and strides along x and y."""
    strides = np.column_stack([np.full(len(file_wh), channels), file_wh[:, 0] * channels])
    steps = turns[:, :0:-1]  # Along the file's x and y.
    firsts = addresses + ((steps < 0) * (file_wh - 1) * strides).sum(axis=1)
    strides *= steps
    return np.column_stack([firsts, np.where(turns[:, :1], strides[:, ::-1], strides)])
