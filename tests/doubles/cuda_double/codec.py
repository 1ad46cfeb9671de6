"""nvImageCodec's GPU decoder, played by its CPU backend. All else in the library is real."""

from contextlib import nullcontext
from typing import NamedTuple
from unittest import mock

import torch

from . import active, hazards, streams
from .placement import accesses, device_of

try:
    from nvidia import nvimgcodec as library
except ImportError:
    library = None
else:
    _RealDecoder, _real_as_image = library.Decoder, library.as_image


def patched():
    if library is None:
        return nullcontext()
    return mock.patch.multiple(library, Decoder=_decoder, as_image=_as_image)


def _decoder(device_id, max_num_cpu_threads, backends):
    if device_id == library.NVIMGCODEC_DEVICE_CPU_ONLY:
        return _RealDecoder(device_id, max_num_cpu_threads, backends)
    if streams.device_number(device_id) != streams.current_device():
        active.double().fault("Wrong device: a decoder makes its streams on the current one")
    decoder = GpuDecoder(streams.device_number(device_id))
    active.double().decoder_threads.append(max_num_cpu_threads)
    return decoder


def _as_image(source, cuda_stream=0):
    if not isinstance(source, torch.Tensor):
        return _real_as_image(source, cuda_stream)
    with torch._C.DisableTorchFunction():
        if device_of(source) is None:
            raise RuntimeError("Only CUDA-accessible memory buffers can be wrapped")
        (span,) = accesses([source], is_write=True)
        return Target(source, span, _real_as_image(span.array().reshape(source.shape)), cuda_stream)


class Target(NamedTuple):
    """A tensor that the library has wrapped."""

    tensor: torch.Tensor
    span: hazards.Access
    on_host: object
    cuda_stream: int


class GpuDecoder:
    def __init__(self, device):
        self._device, self._engine_batch = device, 0
        # The JPEG engine does not wait for the caller's stream, though that stream waits for it.
        self._engine = streams.Stream(device)
        self._on_host = _RealDecoder(
            device_id=library.NVIMGCODEC_DEVICE_CPU_ONLY,
            max_num_cpu_threads=1,
            backends=[library.Backend(library.BackendKind.CPU_ONLY)],
        )

    def decode(self, sources, *, images, params, cuda_stream):
        """Refuse all but JPEGs, and report no damage in those, as the GPU's backends do."""
        double, stream = active.double(), streams.stream_with_handle(cuda_stream, self._device)
        self._engine_batch = self._engine_batch or len(sources)
        double.past_the_engine += max(len(sources) - self._engine_batch, 0)
        if any(target.cuda_stream != cuda_stream for target in images):
            double.fault("Slow: the library waits for the stream of each target that has another")
        if not double.codec_decodes:
            return [None] * len(sources)
        self._on_host.decode(sources, images=[each.on_host for each in images], params=params)
        found = [each if _is_jpeg(source) else None for source, each in zip(sources, images)]
        writes = [each.span._replace(stop=each.span.start + each.on_host.size) for each in images]
        _check_apart(writes)
        hazards.queue(self._engine, writes)
        stream.wait_stream(self._engine)
        hazards.queue(stream, writes[:1])
        return found


def _is_jpeg(source):
    try:
        return source.codec_name == "jpeg"
    except RuntimeError:
        return False


def _check_apart(writes):
    spans = sorted(write[1:3] for write in writes)
    if any(stop > start for (_, stop), (start, _) in zip(spans, spans[1:])):
        active.double().fault("Race: two images of one group are decoded into the same memory")
