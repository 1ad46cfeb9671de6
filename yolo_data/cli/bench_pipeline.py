"""`yolo-data bench` for the multimodal pipelines."""

from __future__ import annotations

import argparse
import pickle
import time
from dataclasses import dataclass

from yolo_data.cli.bench_figures import peak_memory_mb, speed_rows
from yolo_data.cli.options import micro_batch_size
from yolo_data.config import Settings
from yolo_data.errors import DataError
from yolo_data.multimodal import BatchLoader, open_pipeline
from yolo_data.support.parallel import usable_cores


@dataclass(frozen=True)
class PipelineResult:
    """Its fields are the keys of `--json`, so none may be renamed or removed."""

    version: int
    pipeline: str
    data: str | None
    synthetic: bool
    mode: str
    cores: int
    workers: int
    batch_size: int
    images: int
    seconds: float
    images_per_second: float
    startup_seconds: float
    first_batch_seconds: float
    peak_memory_mb: float
    peak_memory_beyond_imports_mb: float


def measure(arguments: argparse.Namespace, settings: Settings, epochs: int) -> PipelineResult:
    if arguments.device not in ("auto", "cpu"):
        raise DataError("The multimodal pipelines make their batches on the CPU. Omit --device.")
    try:
        return _measure(arguments, settings, epochs)
    except pickle.UnpicklingError as error:
        raise DataError(str(error)) from None


def _measure(arguments: argparse.Namespace, settings: Settings, epochs: int) -> PipelineResult:
    memory_of_imports, workers = peak_memory_mb(), arguments.num_workers or 0
    size = micro_batch_size(arguments, settings)
    data, *others = arguments.data or [None]
    if others:
        raise DataError("A multimodal pipeline reads one dataset. Give --data once.")
    if data is None:
        open_pipeline(settings)  # Generating the data is no part of the start-up.

    start = time.perf_counter()
    dataset, collate = open_pipeline(settings, data, seed=arguments.seed)
    with BatchLoader(
        dataset,
        collate,
        batch_size=size,
        shuffle=settings.model.mode == "train",
        seed=arguments.seed,
        num_workers=workers,
        rank=0,
        world_size=1,
    ) as loader:
        startup_seconds = time.perf_counter() - start
        warm_up = iter(loader)
        next(warm_up)
        first_batch_seconds = time.perf_counter() - start
        for _ in warm_up:
            pass
        start = time.perf_counter()
        images = sum(int(batch["sample_valid"].sum()) for _ in range(epochs) for batch in loader)
        seconds = time.perf_counter() - start
    return PipelineResult(
        version=1,
        pipeline=settings.multimodal.pipeline,
        data=data,
        synthetic=data is None,
        mode=settings.model.mode,
        cores=usable_cores(),
        workers=workers,
        batch_size=size,
        images=images,
        seconds=seconds,
        images_per_second=images / seconds,
        startup_seconds=startup_seconds,
        first_batch_seconds=first_batch_seconds,
        peak_memory_mb=peak_memory_mb(),
        peak_memory_beyond_imports_mb=peak_memory_mb() - memory_of_imports,
    )


def rows_of(result: PipelineResult) -> dict[str, str]:
    return {
        "Pipeline": result.pipeline,
        "Data": result.data or "synthetic",
        "Device": f"cpu, {result.cores} cores, {result.workers} worker processes",
        "Batches": f"{result.batch_size}, in {result.mode} mode",
        **speed_rows(result),
        "Peak memory": f"{result.peak_memory_mb:.0f} MB in this process, mapped files included, "
        f"of which {result.peak_memory_beyond_imports_mb:.0f} MB beyond the imports",
    }
