"""nvImageCodec's GPU decoder, played by its CPU backend. The rest of the library is real."""

from contextlib import nullcontext
from unittest import mock

import numpy as np

from . import active, hazards, streams

try:
    from nvidia import nvimgcodec as library
except ImportError:
    library = None
else:
    _RealDecoder = library.Decoder


def patched():
    return mock.patch.object(library, "Decoder", _decoder) if library else nullcontext()


def _decoder(device_id, **options):
    if device_id == library.NVIMGCODEC_DEVICE_CPU_ONLY:
        return _RealDecoder(device_id=device_id, **options)
    return GpuDecoder(streams.device_number(device_id))


class GpuDecoder:
    def __init__(self, device):
        self._device = device
        self._on_host = _RealDecoder(
            device_id=library.NVIMGCODEC_DEVICE_CPU_ONLY,
            max_num_cpu_threads=1,
            backends=[library.Backend(library.BackendKind.CPU_ONLY)],
        )

    def decode(self, sources, params=None, cuda_stream=0):
        """Queue the work on the stream, and refuse all but JPEGs, as the GPU's backends do."""
        stream = streams.stream_with_handle(cuda_stream, self._device)
        images = [
            Image(image, self._device)
            if image is not None and source.codec_name == "jpeg"
            else None
            for source, image in zip(sources, self._on_host.decode(sources, params=params))
        ]
        hazards.queue(stream, [image.allocation.whole(is_write=True) for image in images if image])
        return images


class Image:
    """Its memory is the library's, and is freed with it."""

    def __init__(self, on_host, device):
        self._pixels = np.array(on_host)
        self.allocation = active.double().memories[device].allocate_for_library(self._pixels)
        self.__cuda_array_interface__ = self._pixels.__array_interface__
