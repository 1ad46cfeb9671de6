"""What `run` measures: the speed of the pipeline and of YOLOv4-P5."""

from __future__ import annotations

import argparse
from contextlib import closing
from dataclasses import dataclass
from statistics import fmean
from typing import Sequence

from torch import Tensor

from yolo_data.batch.drawing import draw_sheet
from yolo_data.batch.fields import map_tensors
from yolo_data.cli import options
from yolo_data.cli.run.batch_sources import BatchSource, Target, TimedPass
from yolo_data.cli.run.outputs import Outputs
from yolo_data.config import Settings
from yolo_data.detect import Yolov4P5, load_model
from yolo_data.detect.yolov4.model import check_sides
from yolo_data.detect.yolov4.runners import SMALL_SIDE, IpuRunner, Runner, Timing, TorchRunner
from yolo_data.errors import DataError
from yolo_data.storage.paths import StrPath
from yolo_data.support.wording import printable

_BENCHMARK_STEPS = 101  # As in Graphcore's app.
# Random weights show only a speed, which these limits are enough for.
_RANDOM_STEPS, _RANDOM_SECONDS = 5, 30.0
_ALWAYS_TIMED_PIXELS = 1024 * 1024  # On a busy machine, a crop makes the CPU look far too slow.
_IPU_WARM_UP_CALLS = 100  # Before a benchmark, as in Graphcore's app.
_RULE = "-" * 50


@dataclass(frozen=True)
class Measurement:
    """All that `run` has set up, and the steps that time it."""

    arguments: argparse.Namespace
    settings: Settings
    target: Target
    source: BatchSource
    dataset_paths: Sequence[StrPath]

    def figures(self) -> dict[str, float]:
        """Time the pipeline and the model, as far as the options ask, and return the figures."""
        arguments, mode = self.arguments, self.settings.model.mode
        if arguments.compile_only:
            model = self._build_model()
            if mode != "train" and self.target.is_ipu:
                self._runner(model, self._first_images()).close()
            print("The model and the loader are built.")
            return {}
        if arguments.weights is not None and mode != "train":
            timed, figures = self._time_model()
            return {**figures, **self._report_pass(timed, ", with the model")}

        if mode == "train" and (arguments.weights is not None or arguments.print_summary):
            self._build_model()
        limit = _BENCHMARK_STEPS if arguments.benchmark or mode == "test_inference" else None
        timed = TimedPass(self.source, self.target.device, limit)
        for _ in timed:
            pass
        figures = self._report_pass(timed)
        if mode == "train":
            print("Train mode times the pipeline alone, and trains nothing. See the tutorial.")
            return figures
        try:
            _, model_figures = self._time_model()
            figures.update(model_figures)
        except DataError as error:  # The pipeline takes settings that this one model does not.
            if arguments.benchmark:
                raise
            print(f"The model is not timed. {printable(str(error))}")
        return figures

    def _build_model(self) -> Yolov4P5:
        weights, keys = self.arguments.weights, self.settings.model
        if weights is None:
            model, source = Yolov4P5(self.settings), "random weights"
        else:
            model = load_model(self.settings, weights)
            source = f"the weights in {printable(weights)}"
        print(f"Model: YOLOv4-P5 ({keys.activation}, {keys.normalization} norm), {source}")
        if self.arguments.print_summary:
            print(f"{model}\nParameters: {sum(tensor.numel() for tensor in model.parameters()):,}")
        return model

    def _time_model(self) -> tuple[TimedPass, dict[str, float]]:
        """Go through all batches with real weights, or through a few with random ones."""
        arguments, target, model = self.arguments, self.target, self._build_model()
        is_brief = arguments.weights is None and not arguments.benchmark
        limit = None
        if arguments.benchmark:
            limit = _BENCHMARK_STEPS
        elif is_brief:
            limit = _RANDOM_STEPS
        timed, images = TimedPass(self.source, target.device, limit), self._first_images()
        outputs = Outputs(arguments, self.settings, self.source, self.dataset_paths)
        timings: list[Timing] = []
        with closing(self._runner(model, images)) as runner:
            if arguments.benchmark and target.is_ipu:
                for _ in range(_IPU_WARM_UP_CALLS):
                    runner(images)
            if is_brief and not target.is_ipu and target.device.type == "cpu":
                images = images[: _affordable_count(runner, images)]
            for number, whole in enumerate(timed):
                batch = map_tensors(whole, lambda field: field[: len(images)])
                detections, timing = runner(batch.images)
                timings.append(timing)
                outputs.add(number, batch, detections)
                if is_brief and sum(t.seconds for t in timings) + timing.seconds > _RANDOM_SECONDS:
                    break
        figures = {**self._report_speed(images.shape, timings, timed.waits), **outputs.report()}
        if reason := self._why_no_accuracy():
            print(f"There is no accuracy, since {reason}.")
        return timed, figures

    def _first_images(self) -> Tensor:
        with closing(self.source.batches()) as batches:
            images = next(batches).images.clone()
        check_sides(images.shape)
        return images

    def _runner(self, model: Yolov4P5, images: Tensor) -> Runner:
        model, precision = model.optimize_for_inference(), self.settings.model.precision
        runner: Runner
        if self.target.is_ipu:
            runner = IpuRunner(model, precision, self.target.ipu_options)
        else:
            runner = TorchRunner(model, precision, self.target.device)
        runner.prepare(images)
        return runner

    def _report_speed(
        self, shape: Sequence[int], timings: Sequence[Timing], waits: Sequence[float]
    ) -> dict[str, float]:
        """Print the model's speed on images of `shape`. Graphcore's scripts parse these lines."""
        count, _, height, width = shape
        micro_size = min(options.micro_batch_size(self.arguments, self.settings), count)
        iterations = self.settings.ipuopts.device_iterations if self.target.is_ipu else 1
        lowest = 1000 * fmean(timing.lowest_latency for timing in timings)
        highest = 1000 * fmean(timing.highest_latency for timing in timings)
        mean = 1000 * fmean(timing.mean_latency for timing in timings)
        throughput = fmean(count / timing.seconds for timing in timings)
        print(
            f"Inference stats: image size {width}x{height}, device iterations {iterations}, "
            f"batch size {micro_size}, {len(timings)} steps",
            _RULE,
            "Inference",
            f"Average Min Latency per Batch: {lowest:.3f} ms",
            f"Average Max Latency per Batch: {highest:.3f} ms",
            f"Per-batch latency avg: {mean:.3f} ms",
            f"Average Inference throughput: {throughput:.3f} samples/sec",
            _RULE,
            sep="\n",
        )
        waited = sum(waits)
        share = waited / (waited + sum(timing.seconds for timing in timings))
        print(
            f"Waited for data: {1000 * waited:.1f} ms in all, {share:.1%} of the time, "
            f"of which {1000 * waits[0]:.1f} ms for the first batch"
        )
        return {"throughput": throughput, "latency_ms": mean, "waiting_share": share}

    def _why_no_accuracy(self) -> str | None:
        if self.arguments.weights is None:
            return "the weights are random. Name a checkpoint with --weights"
        if self.settings.model.mode == "test_inference":
            return "the repeated image has no labels"
        return None if self.settings.inference.nms else "inference.nms is false"

    def _report_pass(self, timed: TimedPass, remark: str = "") -> dict[str, float]:
        """Print and return the speed of a pass through the batches, and draw its first batch."""
        count, seconds = timed.image_count, timed.seconds
        shape = " x ".join(map(str, timed.first.images.shape))
        print(f"Batches: {len(timed.waits)} of {shape}, in {self.settings.model.mode} mode")
        print(f"Speed: {count / seconds:.1f} images/s ({count} images in {seconds:.2f} s){remark}")
        file = options.default_output(self.settings, "batch.png", self.dataset_paths)
        options.save_picture(draw_sheet([timed.first], self.source.names), file)
        print(f"Picture: {file}")
        return {"images_per_second": count / seconds}


def _affordable_count(runner: Runner, images: Tensor) -> int:
    """Say how much of a batch the CPU gets through in the time allowed, going by a crop."""
    crop = images[:1, :, :SMALL_SIDE, :SMALL_SIDE]
    seconds_each = runner(crop).timing.seconds * images[0].numel() / crop.numel()
    count = max(int(_RANDOM_SECONDS / seconds_each), 1)
    if seconds_each > _RANDOM_SECONDS and images[0, 0].numel() > _ALWAYS_TIMED_PIXELS:
        raise DataError(f"One image might take {seconds_each:.0f} s. --benchmark runs it anyway.")
    if count < len(images):
        print(
            f"A whole batch might take over {_RANDOM_SECONDS:.0f} s on this CPU, "
            f"so the model gets {count} of its {len(images)} images."
        )
    return count
