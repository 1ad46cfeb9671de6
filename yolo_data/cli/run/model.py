"""The model's part in `run`. No other command needs it, so it is imported only there."""

from __future__ import annotations

import argparse
from contextlib import closing
from dataclasses import dataclass
from typing import Sequence

from torch import Tensor

from yolo_data.cli.options import micro_batch_size
from yolo_data.cli.run.batch_sources import BENCHMARK_STEPS, BatchSource, TimedPass
from yolo_data.cli.run.outputs import Outputs
from yolo_data.cli.run.report import Timings, report_model
from yolo_data.cli.run.target import Target
from yolo_data.config import Settings
from yolo_data.detect import Yolov4P5, load_model
from yolo_data.detect.yolov4.model import check_sides
from yolo_data.detect.yolov4.runners import SMALL_SIDE, IpuRunner, Runner, TorchRunner
from yolo_data.errors import DataError
from yolo_data.storage.textfiles import StrPath
from yolo_data.support.wording import printable

# Random weights show only a speed, which these limits are enough for.
_RANDOM_STEPS, _RANDOM_SECONDS = 5, 30.0
_ALWAYS_TIMED_PIXELS = 1024 * 1024  # On a busy machine, a crop makes the CPU look far too slow.
_IPU_WARM_UP_CALLS = 100  # Before a benchmark, as in Graphcore's app.


def built_model(arguments: argparse.Namespace, settings: Settings) -> Yolov4P5:
    weights = arguments.weights
    model = Yolov4P5(settings) if weights is None else load_model(settings, weights)
    source = "random weights" if weights is None else f"the weights in {printable(weights)}"
    keys = settings.model
    print(f"Model: YOLOv4-P5 ({keys.activation}, {keys.normalization} norm), {source}")
    if arguments.print_summary:
        print(f"{model}\nParameters: {sum(tensor.numel() for tensor in model.parameters()):,}")
    return model


@dataclass(frozen=True)
class Inference:
    arguments: argparse.Namespace
    settings: Settings
    target: Target
    source: BatchSource
    dataset_paths: Sequence[StrPath]

    def compile(self, model: Yolov4P5) -> None:
        if self.target.is_ipu:
            self._runner(model, self._peek()).close()

    def run(self, model: Yolov4P5) -> tuple[TimedPass, dict[str, float]]:
        """Go through all batches with real weights, or through a few with random ones."""
        arguments, target = self.arguments, self.target
        is_brief = arguments.weights is None and not arguments.benchmark
        limit = BENCHMARK_STEPS if arguments.benchmark else _RANDOM_STEPS if is_brief else None
        timed, images = TimedPass(self.source, target.device, limit), self._peek()
        outputs = Outputs(arguments, self.settings, self.source, self.dataset_paths)
        seconds, latencies = [], []
        with closing(self._runner(model, images)) as runner:
            for _ in range(_IPU_WARM_UP_CALLS if arguments.benchmark and target.is_ipu else 0):
                runner(images)
            if is_brief and not target.is_ipu and target.device.type == "cpu":
                images = images[: _affordable_count(runner, images)]
            for number, whole in enumerate(timed):
                batch = type(whole)(*(field[: len(images)] for field in whole))
                step = runner(batch.images)
                seconds.append(step.seconds)
                latencies.append(step.latencies)
                outputs.add(number, batch, step.detections)
                if is_brief and sum(seconds) + step.seconds > _RANDOM_SECONDS:
                    break
        micro_size = min(micro_batch_size(arguments, self.settings), len(images))
        iterations = self.settings.ipuopts.device_iterations if target.is_ipu else 1
        timings = Timings(images.shape, micro_size, iterations, seconds, latencies, timed.waits)
        figures = {**report_model(timings), **outputs.report()}
        if reason := self._why_no_accuracy():
            print(f"There is no accuracy, since {reason}.")
        return timed, figures

    def _peek(self) -> Tensor:
        with closing(self.source.batches()) as batches:
            images = next(batches).images.clone()
        check_sides(images.shape)
        return images

    def _runner(self, model: Yolov4P5, images: Tensor) -> Runner:
        model, precision = model.optimize_for_inference(), self.settings.model.precision
        runner: Runner = (
            IpuRunner(model, precision, self.target.ipu_options)
            if self.target.is_ipu
            else TorchRunner(model, precision, self.target.device)
        )
        runner.prepare(images)
        return runner

    def _why_no_accuracy(self) -> str | None:
        if self.arguments.weights is None:
            return "the weights are random. Name a checkpoint with --weights"
        if self.settings.model.mode == "test_inference":
            return "the repeated image has no labels"
        return None if self.settings.inference.nms else "inference.nms is false"


def _affordable_count(runner: Runner, images: Tensor) -> int:
    """Say how much of a batch the CPU gets through in the time allowed, going by a crop."""
    crop = images[:1, :, :SMALL_SIDE, :SMALL_SIDE]
    each = runner(crop).seconds * images[0].numel() / crop.numel()
    count = max(int(_RANDOM_SECONDS / each), 1)
    if each > _RANDOM_SECONDS and images[0, 0].numel() > _ALWAYS_TIMED_PIXELS:
        raise DataError(f"One image might take {each:.0f} s. --benchmark runs it anyway.")
    if count < len(images):
        print(
            f"A whole batch might take over {_RANDOM_SECONDS:.0f} s on this CPU, "
            f"so the model gets {count} of its {len(images)} images."
        )
    return count
