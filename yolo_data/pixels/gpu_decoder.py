"""Decoding groups of JPEGs on the GPU, into the same form as on the host."""

from __future__ import annotations

import itertools
import math
from queue import SimpleQueue
from typing import NamedTuple, Sequence

import numpy as np
import simplejpeg
import torch

from yolo_data.devices.backends import LAUNCH_LOCK, Backend
from yolo_data.devices.choice import gist_of
from yolo_data.devices.memory import allocating
from yolo_data.errors import warn
from yolo_data.imaging.jpegs import decode_jpeg
from yolo_data.imaging.orientation import TURNS
from yolo_data.pixels.decoder import HostDecoder, has_ending
from yolo_data.pixels.file_reader import FileContents, FileReader
from yolo_data.pixels.jpeg_checks import may_hide_losses, whole_jpegs
from yolo_data.pixels.nvidia_codec import NvidiaCodec, Staging, chunks_for

PIXELS_PER_PROGRAM = 1024
_MEMORY_REMEDY = "Set dataset.gpu_decode to false to decode on the host."
_CODECS = 2  # One alone leaves the hardware idle while it parses.
_LEAST_THREADS = 2  # For each codec.
_GROUP_BYTES = 400_000_000  # Of full-size images, which wait on the GPU to be shrunk.
_TOLERATED_REFUSALS = 0.1  # A share of the whole JPEGs. A few odd files cost no speed.
_FIRST_PICTURE_SHAPE = (64, 64, 3)
_JPEG_ENDINGS = (b".jpg", b"jpeg", b"jfif", b".mpo")
# A Turn for each orientation, and for the unused 0.
_TURNS = np.array([TURNS[1], *(TURNS[orientation] for orientation in range(1, 9))])


class Outcome(NamedTuple):
    """What became of a group of n files."""

    is_filled: np.ndarray  # (n,) bool
    given: int = 0  # The whole JPEGs, which the library was asked to decode.
    reason: str = "It gave no image for them."  # A sentence about those that it refused.


class GpuDecoder:
    """Decodes whole JPEGs. It leaves any other file for the host decoder to decode or report."""

    name = "nvImageCodec"
    group_size = 256  # The hardware engine is fast only on large groups.
    groups_at_once = _CODECS + 1  # So that one group's files are read while the others decode.

    def __init__(
        self,
        host: HostDecoder,
        backend: Backend,
        codecs: Sequence[NvidiaCodec],
        block_size: int,
        shows_losses: bool = True,
    ) -> None:
        """Unless the codecs' pictures show that data is missing, the host checks each file once."""
        from yolo_data.pixels.gpu_kernel import place_images  # Triton is slow to load.

        self.host, self.backend, self._codecs, self._kernel = host, backend, codecs, place_images
        self._given = self._refused = 0
        self._has_warned, self._shows_losses = False, shows_losses
        self._is_intact = np.zeros(len(host.index), bool)  # Known to have lost no data.
        full_bytes = host.index.image_wh.prod(axis=1) * host.channels
        self.suits = suits_gpu(host)
        self.reader = FileReader(host.index, largest_kept=math.inf)  # A group is bounded.
        # A small block, or a dataset that is a fraction of one, asks for less memory here too.
        self._most_images = min(block_size, 4 * len(host.index))
        usual_length = min(self.group_size, self._most_images)
        chunks = chunks_for(full_bytes[self.suits], usual_length, _GROUP_BYTES)
        self._chunk_bytes, self._chunk_count = chunks
        self._chunks_needed = -(-full_bytes // self._chunk_bytes)

    @property
    def slots_wanted(self) -> int:
        """Count the slots that keep every codec supplied with a whole group."""
        length = min(self.group_size, _GROUP_BYTES // int(self.host.stored_bytes.max()))
        return min(_CODECS * length, self._most_images)

    @property
    def staging_bytes(self) -> int:
        return len(self._codecs) * self._chunk_count * self._chunk_bytes

    def new_stagings(self) -> SimpleQueue[Staging]:
        """Return the memory that `decode` needs. The caller owns it, so an idle loader has none."""
        with allocating("decoding JPEGs", self.staging_bytes, self.backend.device, _MEMORY_REMEDY):
            return self.stagings_in(self.backend.allocate(self.staging_bytes))

    def stagings_in(self, memory: torch.Tensor) -> SimpleQueue[Staging]:
        """Share out `staging_bytes` of memory among the codecs."""
        stagings: SimpleQueue[Staging] = SimpleQueue()
        for codec, part in zip(self._codecs, memory.view(len(self._codecs), -1)):
            stagings.put(Staging(codec, part, self._chunk_bytes))
        return stagings

    def group_length(self, image_ids: np.ndarray) -> int:
        """Say how many of the first images make one group."""
        chunks = np.cumsum(self._chunks_needed[image_ids[: self.group_size]])
        return int(np.searchsorted(chunks, self._chunk_count, side="right"))

    def decode(
        self,
        image_ids: np.ndarray,
        files: FileContents,
        addresses: np.ndarray,
        stagings: SimpleQueue[Staging],
    ) -> np.ndarray:
        """Fill the slots at (n,) `addresses`, and return a mask of those that were filled."""
        is_filled, given, reason = self.attempt(image_ids, files, addresses, stagings)
        self._given += given
        self._refused += given - int(is_filled.sum())
        if self._refused > _TOLERATED_REFUSALS * self._given and not self._has_warned:
            self._has_warned = True
            warn(
                f"nvImageCodec failed on {self._refused} of {self._given} JPEGs, so the host "
                f"decodes those, which is slower. {reason} A full GPU is the usual cause. This "
                "warning is given once. yolo-data bench reports the share that the GPU decodes."
            )
        return is_filled

    def attempt(
        self,
        image_ids: np.ndarray,
        files: FileContents,
        addresses: np.ndarray,
        stagings: SimpleQueue[Staging],
    ) -> Outcome:
        """Fill the slots at (n,) `addresses`. Unlike `decode`, give no warning of refused files."""
        index = self.host.index
        turns, upright_wh = _TURNS[index.orientations[image_ids]], index.image_wh[image_ids]
        file_wh = np.where(turns[:, :1], upright_wh[:, ::-1], upright_wh)
        is_whole = whole_jpegs(*files, file_wh)
        if not is_whole.any():
            return Outcome(is_whole)
        whole = list(itertools.compress(files.each(), is_whole.tolist()))
        sources, staging = np.zeros(len(image_ids), np.int64), stagings.get()
        try:
            self.backend.wait()  # Until the last group has been moved out of the staging memory.
            try:
                sources[is_whole] = staging.decode(whole, self._chunks_needed[image_ids[is_whole]])
            except (RuntimeError, MemoryError, ValueError) as error:
                return Outcome(np.zeros_like(is_whole), len(whole), f"It said: {gist_of(error)}")
            is_damaged = self._damaged(image_ids, files, file_wh, sources, staging)
            is_filled = (sources > 0) & ~is_damaged
            if is_filled.any():
                strides = _upright_strides(sources, file_wh, turns, self.host.channels)
                columns = (strides, upright_wh, addresses, self.host.stored_wh[image_ids])
                self._place(np.column_stack(columns)[is_filled])
            return Outcome(is_filled, len(whole) - int(is_damaged.sum()))
        finally:
            stagings.put(staging)

    def close(self) -> None:
        """Drop the codecs, with their threads and buffers."""
        self._codecs = []
        self.reader.free_memory()

    def _damaged(
        self,
        image_ids: np.ndarray,
        files: FileContents,
        file_wh: np.ndarray,
        sources: np.ndarray,
        staging: Staging,
    ) -> np.ndarray:
        """Mask the decoded files that lack data, which the library does not report.

        Only the host's decoder can tell. It is asked about the suspects, and once for each.
        """
        is_damaged = np.zeros(len(image_ids), bool)
        unchecked = np.flatnonzero((sources > 0) & ~self._is_intact[image_ids])
        if not len(unchecked):
            return is_damaged
        suspects, channels = unchecked, self.host.channels
        if self._shows_losses:
            repeats = staging.end_in_repeats(
                sources[unchecked], file_wh[unchecked], channels, self.backend
            )
            suspects = unchecked[repeats | may_hide_losses(*files, unchecked)]
        contents = files.each()
        for number in suspects.tolist():
            picture = decode_jpeg(contents[number], 1, file_wh[number].tolist(), reduction=8)
            is_damaged[number] = picture is None
        self._is_intact[image_ids[unchecked]] = ~is_damaged[unchecked]
        return is_damaged

    def _place(self, table: np.ndarray) -> None:
        """Launch `place_images`, which says what the columns of the (n, 8) table are."""
        most_pixels = int((table[:, -2] * table[:, -1]).max())
        kernel = self._kernel[(-(-most_pixels // PIXELS_PER_PROGRAM), len(table))]
        on_device = self.backend.upload(table)
        with LAUNCH_LOCK:
            kernel(on_device, self.host.channels, PIXELS_PER_PROGRAM)


def open_codecs(backend: Backend, channels: int, threads: int) -> list[NvidiaCodec]:
    """Start the library's decoders, which share out the loader's number of threads.

    A codec takes the size of its first group as the most that its JPEG engine is ever given. The
    other files of a larger one would be decoded more slowly. So each first decodes a whole group.
    """
    picture, count = np.zeros(_FIRST_PICTURE_SHAPE, np.uint8), GpuDecoder.group_size
    file = np.frombuffer(simplejpeg.encode_jpeg(picture), np.uint8).copy()
    threads_each = max(threads // _CODECS, _LEAST_THREADS)
    with backend.activated():
        codecs = [NvidiaCodec(backend.device, channels, threads_each) for _ in range(_CODECS)]
        memory = backend.allocate(count * picture.size)
        backend.wait()
        for codec in codecs:
            Staging(codec, memory, picture.size).decode([file] * count, np.ones(count, np.int64))
    return codecs


def suits_gpu(host: HostDecoder) -> np.ndarray:
    """Return an (N,) mask of the images that are named as JPEGs, fit, and are not tiles."""
    index = host.index
    fits = index.image_wh.prod(axis=1) * host.channels <= _GROUP_BYTES
    return np.asarray(has_ending(index, _JPEG_ENDINGS) & fits & ~host.is_cut)


def _upright_strides(
    addresses: np.ndarray, file_wh: np.ndarray, turns: np.ndarray, channels: int
) -> np.ndarray:
    """Express each turn to upright as (n, 3): a first byte, and strides along x and y."""
    strides = np.column_stack([np.full(len(file_wh), channels), file_wh[:, 0] * channels])
    steps = turns[:, [2, 1]]  # Along the file's x and y.
    firsts = addresses + np.where(steps < 0, (file_wh - 1) * strides, 0).sum(axis=1)
    strides *= steps
    return np.column_stack([firsts, np.where(turns[:, :1], strides[:, ::-1], strides)])
