"""All the calls to nvImageCodec."""

from __future__ import annotations

import importlib
import threading
from typing import Any, Sequence

import numpy as np
import torch

from yolo_data.devices.backends import sleep_until_done
from yolo_data.support.cores import usable_cores

LIBRARY = "nvidia.nvimgcodec"


class NvidiaCodec:
    """One decoder with a stream of its own, which decodes into memory that torch holds.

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

        The library keeps a target's own row stride for an image that fits inside its shape. This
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
            finally:  # Also after an error, a part of the group may still be on its way.
                if self._stream:
                    sleep_until_done(self._stream)
        return np.array([image is not None for image in images], bool)
