"""All the calls to nvImageCodec."""

from __future__ import annotations

from typing import Any, NamedTuple, Sequence

import torch

from yolo_data.lanes import sleep_until_done

_HELPER_THREADS = 2  # They parse, and do the hybrid backend's Huffman decoding.


class Decoded(NamedTuple):
    """An (H, W, C) RGB or grey image, not yet turned upright, with no padding between rows."""

    address: int
    shape: tuple[int, ...]
    owner: Any  # The memory lives as long as this does.


class NvidiaCodec:
    """One decoder with a stream of its own. Only one thread may use it at a time.

    On the CPU it uses the library's CPU backend, which lets tests run all that is built on it.
    """

    def __init__(self, device: torch.device, channels: int) -> None:
        from nvidia import nvimgcodec as library

        kinds = library.BackendKind
        self._stream = torch.cuda.Stream(device) if device.type == "cuda" else None
        if self._stream:
            number, backends = device.index, [kinds.HW_GPU_ONLY, kinds.HYBRID_CPU_GPU]
        else:
            number, backends = library.NVIMGCODEC_DEVICE_CPU_ONLY, [kinds.CPU_ONLY]
        self._code_stream = library.CodeStream
        self._decoder = library.Decoder(
            device_id=number,
            max_num_cpu_threads=_HELPER_THREADS,
            backends=[library.Backend(kind) for kind in backends],
        )
        self._params = library.DecodeParams(
            apply_exif_orientation=False,  # The index's orientation is the one rule.
            color_spec=library.ColorSpec.SRGB if channels == 3 else library.ColorSpec.GRAY,
        )

    def decode(self, files: Sequence[bytes]) -> list[Decoded | None]:
        """Return complete images, and None for each file that the library refuses."""
        sources = [self._code_stream(data) for data in files]
        stream = self._stream.cuda_stream if self._stream else 0
        images = self._decoder.decode(sources, params=self._params, cuda_stream=stream)
        if self._stream:
            sleep_until_done(self._stream)
        return [None if image is None else self._described(image) for image in images]

    def _described(self, image: Any) -> Decoded | None:
        interface = image.__cuda_array_interface__ if self._stream else image.__array_interface__
        _, width, channels = shape = tuple(interface["shape"])
        if interface["strides"] not in (None, (width * channels, channels, 1)):
            return None
        return Decoded(interface["data"][0], shape, image)
