"""`yolo-data bench`: the loader's speed, memory and stages."""

from __future__ import annotations

import argparse
import json
import time
from dataclasses import asdict, dataclass

import torch

from yolo_data.cli import bench_pipeline, loaders, options
from yolo_data.cli.bench_figures import peak_memory_mb, speed_rows
from yolo_data.config import DEFAULT_CONFIG, Settings
from yolo_data.devices.backends import wait_for
from yolo_data.layout.letterbox import OutputSize
from yolo_data.loader import Loader
from yolo_data.pixels.decoder import HostDecoder
from yolo_data.pixels.gpu_decoder import GpuDecoder
from yolo_data.redaction import redacted
from yolo_data.support.arguments import whole_number
from yolo_data.support.parallel import usable_cores

_SYNTHETIC_IMAGES = 1024
_MB = 1e6
_LEAST_EPOCHS = 3
_HEAD_STARTS = 20  # Time this many times the work that may be done ahead, which is then under 5%.
_LEAST_SECONDS, _ENOUGH_SECONDS = 1.0, 30.0
_ADVICE = {
    "plan": "Try a larger batch.",
    "read": "Try a local drive, more threads, or dataset.train.cache_data.",
    "decode": "Try dataset.train.cache_data or more cores. On a GPU, run: yolo-data doctor",
    "render": "Try a GPU, more cores, or model.uint_io.",
}


@dataclass(frozen=True)
class BenchResult:
    """Its fields are the keys of `--json`, so none may be renamed or removed."""

    version: int
    data: str
    synthetic: bool
    mode: str
    device: str
    cores: int
    batch_size: int
    image_size: int  # The config key. The batches have the width and height below.
    image_width: int
    image_height: int
    images: int
    seconds: float
    images_per_second: float
    startup_seconds: float
    first_batch_seconds: float
    head_start_share: float  # The most of the timed work that can have been done beforehand.
    renderer: str
    decoder: str  # The one that decoded most images.
    gpu_decoded_share: float
    limiting_stage: str
    stage_shares: dict[str, float]
    stage_ms_per_image: dict[str, float]
    peak_memory_mb: float
    peak_memory_beyond_imports_mb: float
    peak_gpu_memory_mb: float | None


def execute(arguments: argparse.Namespace) -> None:
    if arguments.pipeline and arguments.config == DEFAULT_CONFIG:
        arguments.config = f"configs/multimodal-{arguments.pipeline}.yaml"
    settings = options.settings_from(arguments)
    if arguments.pipeline:
        settings = settings.changed({"multimodal.pipeline": arguments.pipeline})
    epochs = None if arguments.epochs is None else whole_number("--epochs", arguments.epochs, 1)
    if settings.multimodal.pipeline:
        measured = bench_pipeline.measure(arguments, settings, epochs or _LEAST_EPOCHS)
        figures, rows = asdict(measured), bench_pipeline.rows_of(measured)
    else:
        result = _measure(arguments, settings, epochs)
        figures, rows = asdict(result), _rows_of(result)
    text = "\n".join(f"{title + ':':<13}{text}" for title, text in rows.items())
    print(json.dumps(figures, indent=2) if arguments.json else text)


def _measure(arguments: argparse.Namespace, settings: Settings, epochs: int | None) -> BenchResult:
    memory_of_imports = peak_memory_mb()
    data = arguments.data or options.synthetic_data(_SYNTHETIC_IMAGES, settings)

    start = time.perf_counter()
    with loaders.loader_from(arguments, settings, data) as loader:
        startup_seconds = time.perf_counter() - start
        warm_up = iter(loader)
        next(warm_up)
        wait_for(loader.device)
        first_batch_seconds = time.perf_counter() - start
        for _ in warm_up:
            pass
        before = loader.diagnostics()
        lead = before.batches_ahead / len(loader)
        epochs, seconds = _time_epochs(loader, epochs, lead)
        after = loader.diagnostics()

    spent = {stage: now - before.stage_seconds[stage] for stage, now in after.stage_seconds.items()}
    is_gpu, size = loader.device.type == "cuda", settings.model.size
    gpu_share = after.gpu_decoded_share
    images = epochs * loaders.images_in_epoch(loader, settings)
    return BenchResult(
        version=1,
        data=" + ".join(map(redacted, data)),
        synthetic=arguments.data is None,
        mode=settings.model.mode,
        device=loaders.device_name(loader.device),
        cores=usable_cores(),
        batch_size=loader.batch_size,
        image_size=settings.model.image_size,
        image_width=size.width,
        image_height=size.height,
        images=images,
        seconds=seconds,
        images_per_second=images / seconds,
        startup_seconds=startup_seconds,
        first_batch_seconds=first_batch_seconds,
        head_start_share=min(lead / epochs, 1.0),
        renderer=after.renderer,
        decoder=GpuDecoder.name if gpu_share > 0.5 else HostDecoder.name,
        gpu_decoded_share=gpu_share,
        limiting_stage=max(spent, key=spent.__getitem__),
        stage_shares={stage: part / (sum(spent.values()) or 1) for stage, part in spent.items()},
        stage_ms_per_image={stage: 1000 * part / images for stage, part in spent.items()},
        peak_memory_mb=peak_memory_mb(),
        peak_memory_beyond_imports_mb=peak_memory_mb() - memory_of_imports,
        peak_gpu_memory_mb=torch.cuda.max_memory_allocated(loader.device) / _MB if is_gpu else None,
    )


def _time_epochs(loader: Loader, wanted: int | None, lead: float) -> tuple[int, float]:
    """Return a count of epochs and their seconds. Decoding may run `lead` epochs ahead."""

    def is_enough(epochs: int, seconds: float) -> bool:
        if wanted:
            return epochs == wanted
        is_fair = epochs >= _HEAD_STARTS * lead and seconds >= _LEAST_SECONDS
        return epochs >= _LEAST_EPOCHS and (is_fair or seconds >= _ENOUGH_SECONDS)

    wait_for(loader.device)
    start, epochs = time.perf_counter(), 0
    while not is_enough(epochs, time.perf_counter() - start):
        for _ in loader:
            pass
        epochs += 1
    wait_for(loader.device)
    return epochs, time.perf_counter() - start


def _rows_of(result: BenchResult) -> dict[str, str]:
    stages = ", ".join(
        f"{stage} {share:.0%} ({result.stage_ms_per_image[stage]:.2f} ms per image)"
        for stage, share in result.stage_shares.items()
    )
    size = OutputSize(result.image_width, result.image_height)
    gpu_memory = result.peak_gpu_memory_mb
    decoding = f"decoding with {result.decoder}"
    if 0 < result.gpu_decoded_share < 1:
        decoding += f" (the GPU decodes {result.gpu_decoded_share:.1%} of the images)"
    rows = {
        "Data": "synthetic" if result.synthetic else result.data,
        "Device": f"{result.device}, {result.cores} cores",
        "Path": f"{decoding}, drawing with the {result.renderer} renderer",
        "Batches": f"{result.batch_size} at {size.label} px, in {result.mode} mode",
        **speed_rows(result),
        "Stages": stages,
        "Limited by": f"{result.limiting_stage}. {_ADVICE[result.limiting_stage]}",
        "Peak memory": f"{result.peak_memory_mb:.0f} MB, "
        f"of which {result.peak_memory_beyond_imports_mb:.0f} MB beyond the imports"
        + ("" if gpu_memory is None else f"; {gpu_memory:.0f} MB on the GPU"),
    }
    if result.head_start_share > 1 / _HEAD_STARTS:
        rows["Caution"] = (
            f"Up to {result.head_start_share:.0%} of the timed work may have been done ahead. "
            "Raise --epochs for a more reliable figure."
        )
    return rows
