"""Running the model on a batch and timing it, on the CPU, a GPU or an IPU."""

from __future__ import annotations

import time
from typing import Any, NamedTuple, Union

import torch
from torch import Tensor, nn

from yolo_data.detect.yolov4.model import Detections, Yolov4P5
from yolo_data.devices.backends import wait_for
from yolo_data.errors import DataError
from yolo_data.ipu.options import import_poptorch
from yolo_data.redaction import redacted_cause

# A CPU gains nothing from more pixels at a time, and each takes about 1 kB of activations.
_CPU_PIXELS = 2**20
_GPU_WARM_UP_CALLS = 3
SMALL_SIDE = 256  # A crop this large shows a CPU's pace in a fraction of a second.


class Timing(NamedTuple):
    """Of one call of the model, in seconds. The three latencies differ only on an IPU."""

    seconds: float  # The whole call, with NMS.
    lowest_latency: float
    highest_latency: float
    mean_latency: float


class Step(NamedTuple):
    detections: Detections | None  # None if `inference.nms` is false.
    timing: Timing


class TorchRunner:
    """Moves the model to the device, in place. A CPU computes in float32 whatever the precision."""

    def __init__(self, model: Yolov4P5, precision: str, device: torch.device) -> None:
        self._is_gpu, self._device = device.type != "cpu", device
        self._model = _with_precision(model, precision if self._is_gpu else "single")
        self._model.to(device, memory_format=torch.channels_last)  # type: ignore[call-overload]

    def prepare(self, images: Tensor) -> None:
        """Do the work of a first call, so that it is not timed."""
        if self._is_gpu:
            for _ in range(_GPU_WARM_UP_CALLS):
                self(images)
        else:
            self(images[:1, :, :SMALL_SIDE, :SMALL_SIDE])

    @torch.no_grad()
    def __call__(self, images: Tensor) -> Step:
        start = time.perf_counter()
        at_a_time = len(images) if self._is_gpu else max(_CPU_PIXELS // images[0, 0].numel(), 1)
        try:
            outputs = [self._model(part) for part in images.split(at_a_time)]
        except torch.cuda.OutOfMemoryError:
            raise DataError(
                f"The GPU's memory does not hold the model with {len(images)} images of this "
                "size. Use a smaller batch."
            ) from None
        found = Detections(*map(torch.cat, zip(*outputs))) if self._model.suppresses else None
        wait_for(self._device)
        seconds = time.perf_counter() - start
        return Step(found, Timing(seconds, seconds, seconds, seconds))

    def close(self) -> None:
        pass


class IpuRunner:
    """Runs the model on an IPU. NMS has no fixed shapes, so the host does that."""

    def __init__(self, model: Yolov4P5, precision: str, options: Any) -> None:
        self._suppression = model.suppression if model.suppresses else None
        model = _with_precision(model, precision)
        on_ipu = _UpToCandidates(model).eval() if model.suppresses else model
        self._executor = import_poptorch().inferenceModel(on_ipu, options)

    def prepare(self, images: Tensor) -> None:
        try:
            self._executor.compile(images)
        except import_poptorch().Error as error:  # As when the IPUs are too small, or all taken.
            reason = " ".join(str(error).split())
            problem = f"PopTorch cannot put the model on an IPU: {reason}"
            raise DataError(problem) from redacted_cause(error)

    def __call__(self, images: Tensor) -> Step:
        start = time.perf_counter()
        output = self._executor(images)
        found = self._suppression.detections(output) if self._suppression else None
        return Step(found, Timing(time.perf_counter() - start, *self._executor.getLatency()))

    def close(self) -> None:
        self._executor.destroy()


Runner = Union[TorchRunner, IpuRunner]


class _UpToCandidates(nn.Module):
    def __init__(self, model: Yolov4P5) -> None:
        super().__init__()
        self.model = model

    def forward(self, images: Tensor) -> Tensor:
        return self.model.candidates(images)


def _with_precision(model: Yolov4P5, precision: str) -> Yolov4P5:
    """`mixed` leaves the heads in float32. Boxes are always decoded in float32."""
    halved: list[nn.Module] = [] if precision == "single" else [model.backbone, model.neck]
    if precision == "half":
        halved += [head.detect for head in model.heads]
    for part in halved:
        part.half()
    return model
