"""All the calls to nvImageCodec, and the staging memory on the GPU that it decodes into."""

from __future__ import annotations

import importlib
import threading
from typing import Any, Sequence

import numpy as np
import torch

from yolo_data.devices.backends import Backend, sleep_until_done
from yolo_data.support.parallel import usable_cores

LIBRARY = "nvidia.nvimgcodec"
_CHUNKS_PER_IMAGE = 4  # On average. More waste less memory, and take longer to wrap.
_CHUNK_ALIGNMENT = 768  # Of whole pixels, and of the 256 bytes that CUDA itself aligns to.
# Columns near the end of a row, but not at its edge, and those that lie one unit of blocks earlier.
_LAST_COLUMNS = np.array([range(-10, -2), range(-26, -18)])


class NvidiaCodec:
    """One decoder with a separate stream, which decodes into memory that torch holds.

    On the CPU it uses the library's CPU backend, which lets tests run all that is built on it.
    """

    def __init__(self, device: torch.device, channels: int, threads: int) -> None:
        """The `threads` parse, and do the entropy decoding where the GPU has no JPEG engine."""
        library = importlib.import_module(LIBRARY)
        kinds = library.BackendKind
        self._stream = torch.cuda.Stream(device) if device.type == "cuda" else None
        if self._stream:
            number, backends = device.index, [kinds.HW_GPU_ONLY, kinds.HYBRID_CPU_GPU]
        else:
            number, backends = library.NVIMGCODEC_DEVICE_CPU_ONLY, [kinds.CPU_ONLY]
        self._library, self._channels, self._lock = library, channels, threading.Lock()
        self._stream_handle = self._stream.cuda_stream if self._stream else 0
        self._decoder = library.Decoder(
            device_id=number,
            # The library keeps a core for its caller, and warns of a request that does not.
            max_num_cpu_threads=min(threads, max(usable_cores() - 1, 1)),
            backends=[library.Backend(kind) for kind in backends],
        )
        self._params = library.DecodeParams(
            apply_exif_orientation=False,  # The index's orientation is the one rule.
            color_spec=library.ColorSpec.SRGB if channels == 3 else library.ColorSpec.GRAY,
        )

    def target(self, memory: torch.Tensor) -> Any:
        """Wrap flat uint8 memory, so that any number of images in turn can be decoded into it.

        The library keeps a target's row stride for an image that fits inside its shape. This
        shape has one row, so every image is written from the start, with no padding.
        """
        row = memory[: len(memory) - len(memory) % self._channels].view(1, -1, self._channels)
        # With any other stream than the decoder's, the library waits for it at every image.
        return self._library.as_image(row if self._stream else row.numpy(), self._stream_handle)

    def decode(self, files: Sequence[np.ndarray], targets: list[Any]) -> np.ndarray:
        """Write (H, W, C) RGB or grey images, and return a mask of those that are complete.

        No work that uses the targets may be queued: the JPEG engine may ignore stream order.
        """
        sources = list(map(self._library.CodeStream, files))
        with self._lock:
            try:
                images = self._decoder.decode(
                    sources, images=targets, params=self._params, cuda_stream=self._stream_handle
                )
            finally:  # Also after an error, a part of the group may still be in progress.
                if self._stream:
                    sleep_until_done(self._stream)
        return np.array([image is not None for image in images], bool)


class Staging:
    """The memory in which a group of JPEGs is decoded, before each is moved to its slot.

    It is cut into equal chunks, and an image takes as many neighbouring ones as it needs.
    Wrapping memory for the library takes longer than all else that the host does for an image. So
    each chunk has one wrapper, which reaches to the end of the memory and is made only once.
    """

    def __init__(self, codec: NvidiaCodec, memory: torch.Tensor, chunk_bytes: int) -> None:
        self._codec, self._memory, self._chunk_bytes = codec, memory, chunk_bytes
        self._targets: list[Any] = [None] * (len(memory) // chunk_bytes)

    def decode(self, files: Sequence[np.ndarray], chunk_counts: np.ndarray) -> np.ndarray:
        """Return the (n,) address of each decoded image, or 0 where the library gave none."""
        chunks = np.cumsum(chunk_counts) - chunk_counts
        targets = [self._targets[chunk] or self._new_target(chunk) for chunk in chunks.tolist()]
        is_decoded = self._codec.decode(files, targets)
        return np.where(is_decoded, self._memory.data_ptr() + chunks * self._chunk_bytes, 0)

    def end_in_repeats(
        self, addresses: np.ndarray, file_wh: np.ndarray, channels: int, backend: Backend
    ) -> np.ndarray:
        """Say of n decoded images whether their last blocks are alike, or too few to compare.

        A decoder that runs out of data goes on with one block, again and again.
        """
        widths, heights = file_wh[:, :1, None], file_wh[:, 1:, None]
        pixels = (heights - 1) * widths + np.maximum(widths + _LAST_COLUMNS, 0)  # (n, 2, 8)
        starts = (addresses - self._memory.data_ptr())[:, None, None] + pixels * channels
        on_device = self._memory[backend.upload(starts[..., None] + np.arange(channels))]
        backend.wait()  # The copy would spin while it waits.
        values = on_device.cpu().numpy()
        are_alike = (values[:, 0] == values[:, 1]).all(axis=(1, 2))
        return np.asarray(are_alike | (file_wh[:, 0] < -_LAST_COLUMNS.min()))

    def _new_target(self, chunk: int) -> Any:
        self._targets[chunk] = self._codec.target(self._memory[chunk * self._chunk_bytes :])
        return self._targets[chunk]


def chunks_for(image_bytes: np.ndarray, group_size: int, most_bytes: int) -> tuple[int, int]:
    """Return the size and number of chunks that hold a usual group, or the largest image."""
    usual, largest = image_bytes.sum() / max(len(image_bytes), 1), image_bytes.max(initial=1)
    chunk_bytes = _CHUNK_ALIGNMENT * (1 + int(usual / _CHUNKS_PER_IMAGE / _CHUNK_ALIGNMENT))
    # An image leaves half of its last chunk empty, on average.
    for_group = min(int(group_size * (_CHUNKS_PER_IMAGE + 0.5)), most_bytes // chunk_bytes)
    return chunk_bytes, max(for_group, -(-int(largest) // chunk_bytes))
