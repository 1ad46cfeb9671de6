"""What `run` says of its speed. Graphcore's benchmark scripts parse the model's lines."""

from __future__ import annotations

from statistics import fmean
from typing import NamedTuple, Sequence

from yolo_data.cli.run.batch_sources import TimedPass

_RULE = "-" * 50


class Timings(NamedTuple):
    shape: Sequence[int]  # Of the images in one call of the model.
    micro_batch_size: int
    device_iterations: int
    seconds: Sequence[float]  # For each call.
    latencies: Sequence[tuple[float, float, float]]  # For each call: lowest, highest, mean.
    waits: Sequence[float]  # Before each call.


def report_pass(timed: TimedPass, mode: str, remark: str = "") -> dict[str, float]:
    count, seconds = timed.image_count, timed.seconds
    shape = " x ".join(map(str, timed.first.images.shape))
    print(f"Batches: {len(timed.waits)} of {shape}, in {mode} mode")
    print(f"Speed: {count / seconds:.1f} images/s ({count} images in {seconds:.2f} s){remark}")
    return {"images_per_second": count / seconds}


def report_model(timings: Timings) -> dict[str, float]:
    count, _, height, width = timings.shape
    lowest, highest, mean = (1000 * fmean(column) for column in zip(*timings.latencies))
    throughput = fmean(count / seconds for seconds in timings.seconds)
    print(
        f"Inference stats: image size {width}x{height}, "
        f"device iterations {timings.device_iterations}, "
        f"batch size {timings.micro_batch_size}, {len(timings.seconds)} steps",
        _RULE,
        "Inference",
        f"Average Min Latency per Batch: {lowest:.3f} ms",
        f"Average Max Latency per Batch: {highest:.3f} ms",
        f"Per-batch latency avg: {mean:.3f} ms",
        f"Average Inference throughput: {throughput:.3f} samples/sec",
        _RULE,
        sep="\n",
    )
    waited = sum(timings.waits)
    share = waited / (waited + sum(timings.seconds))
    print(
        f"Waited for data: {1000 * waited:.1f} ms in all, {share:.1%} of the time, "
        f"of which {1000 * timings.waits[0]:.1f} ms for the first batch"
    )
    return {"throughput": throughput, "latency_ms": mean, "waiting_share": share}
