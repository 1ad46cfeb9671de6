"""`yolo-data bench`: the speed and memory of the loader, or of a multimodal pipeline."""

from __future__ import annotations

import argparse
import json
import pickle
import resource
import sys
import time
from dataclasses import asdict, dataclass
from typing import Any, Callable, Iterable, NamedTuple

import torch

from yolo_data.cli import loaders, options
from yolo_data.config import DEFAULT_CONFIG, Settings
from yolo_data.devices.backends import wait_for
from yolo_data.errors import DataError
from yolo_data.multimodal import BatchLoader, open_pipeline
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
class Speed:
    """What every benchmark measures. The fields are keys of `--json`, so none may be renamed."""

    synthetic: bool
    images: int
    seconds: float
    images_per_second: float
    startup_seconds: float
    first_batch_seconds: float
    peak_memory_mb: float
    peak_memory_beyond_imports_mb: float

    def rows(self) -> dict[str, str]:
        noun = "synthetic images" if self.synthetic else "images"
        return {
            "Speed": f"{self.images_per_second:.1f} images/s "
            f"({self.images} {noun} in {self.seconds:.2f} s)",
            "First batch": f"{self.first_batch_seconds:.2f} s, "
            f"of which start-up {self.startup_seconds:.2f} s",
        }

    def memory_text(self, scope: str = "") -> str:
        beyond = self.peak_memory_beyond_imports_mb
        return f"{self.peak_memory_mb:.0f} MB{scope}, of which {beyond:.0f} MB beyond the imports"


class _Result(NamedTuple):
    figures: dict[str, Any]  # For `--json`. Programs read the keys, so none may be renamed.
    rows: dict[str, str]  # For the terminal, by title.


def bench_command(arguments: argparse.Namespace) -> None:
    if arguments.pipeline and arguments.config == DEFAULT_CONFIG:
        arguments.config = f"configs/multimodal-{arguments.pipeline}.yaml"
    settings = options.settings_from(arguments)
    if arguments.pipeline:
        settings = settings.changed({"multimodal.pipeline": arguments.pipeline})
    epochs = None if arguments.epochs is None else whole_number("--epochs", arguments.epochs, 1)
    if settings.multimodal.pipeline:
        try:
            result = _bench_pipeline(arguments, settings, epochs or _LEAST_EPOCHS)
        except pickle.UnpicklingError as error:
            raise DataError(str(error)) from None
    else:
        result = _bench_loader(arguments, settings, epochs)
    if arguments.json:
        common = {"version": 1, "mode": settings.model.mode, "cores": usable_cores()}
        print(json.dumps({**common, **result.figures}, indent=2))
    else:
        print("\n".join(f"{title + ':':<13}{text}" for title, text in result.rows.items()))


def _bench_loader(arguments: argparse.Namespace, settings: Settings, epochs: int | None) -> _Result:
    timer = _Timer(is_synthetic=arguments.data is None)
    data = arguments.data or options.synthetic_data(_SYNTHETIC_IMAGES, settings)

    def load_epoch() -> int:
        for _ in loader:
            pass
        return loaders.images_in_epoch(loader, settings)

    timer.start()
    with loaders.loader_from(arguments, settings, data) as loader:
        timer.warm_up(loader, loader.device)
        before = loader.diagnostics()
        epochs_ahead = before.batches_ahead / len(loader)
        epochs, speed = timer.time_epochs(load_epoch, loader.device, epochs, epochs_ahead)
        after = loader.diagnostics()

    spent = {stage: now - before.stage_seconds[stage] for stage, now in after.stage_seconds.items()}
    shares = {stage: seconds / (sum(spent.values()) or 1) for stage, seconds in spent.items()}
    ms_per_image = {stage: 1000 * seconds / speed.images for stage, seconds in spent.items()}
    slowest = max(spent, key=spent.__getitem__)
    head_start = min(epochs_ahead / epochs, 1.0)  # The share that may have been done beforehand.
    gpu_share = after.gpu_decoded_share
    decoder = GpuDecoder.name if gpu_share > 0.5 else HostDecoder.name
    decoding = f"decoding with {decoder}"
    if 0 < gpu_share < 1:
        decoding += f" (the GPU decodes {gpu_share:.1%} of the images)"
    memory, gpu_memory_mb = speed.memory_text(), None
    if loader.device.type == "cuda":
        gpu_memory_mb = torch.cuda.max_memory_allocated(loader.device) / _MB
        memory += f"; {gpu_memory_mb:.0f} MB on the GPU"
    model, device = settings.model, loaders.device_name(loader.device)
    paths = " + ".join(map(redacted, data))
    figures = {
        "data": paths,
        "device": device,
        "batch_size": loader.batch_size,
        "image_size": model.image_size,  # The config key. Batches have the width and height.
        "image_width": model.size.width,
        "image_height": model.size.height,
        **asdict(speed),
        "peak_gpu_memory_mb": gpu_memory_mb,
        "head_start_share": head_start,
        "renderer": after.renderer,
        "decoder": decoder,
        "gpu_decoded_share": gpu_share,
        "limiting_stage": slowest,
        "stage_shares": shares,
        "stage_ms_per_image": ms_per_image,
    }
    rows = {
        "Data": "synthetic" if speed.synthetic else paths,
        "Device": f"{device}, {usable_cores()} cores",
        "Path": f"{decoding}, drawing with the {after.renderer} renderer",
        "Batches": f"{loader.batch_size} at {model.size.label} px, in {model.mode} mode",
        **speed.rows(),
        "Stages": ", ".join(
            f"{stage} {shares[stage]:.0%} ({ms_per_image[stage]:.2f} ms per image)"
            for stage in spent
        ),
        "Limited by": f"{slowest}. {_ADVICE[slowest]}",
        "Peak memory": memory,
    }
    if head_start > 1 / _HEAD_STARTS:
        rows["Caution"] = (
            f"Up to {head_start:.0%} of the timed work may have been done ahead. "
            "Raise --epochs for a more reliable figure."
        )
    return _Result(figures, rows)


def _bench_pipeline(arguments: argparse.Namespace, settings: Settings, epochs: int) -> _Result:
    if arguments.device not in ("auto", "cpu"):
        raise DataError("The multimodal pipelines make their batches on the CPU. Omit --device.")
    size, workers = options.micro_batch_size(arguments, settings), arguments.num_workers or 0
    data, *others = arguments.data or [None]
    if others:
        raise DataError("A multimodal pipeline reads one dataset. Give --data once.")
    timer, cpu = _Timer(is_synthetic=data is None), torch.device("cpu")
    if data is None:
        open_pipeline(settings)  # Generating the data is no part of the start-up.

    def load_epoch() -> int:
        return sum(int(batch["sample_valid"].sum()) for batch in loader)

    timer.start()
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
        timer.warm_up(loader, cpu)
        _, speed = timer.time_epochs(load_epoch, cpu, epochs)

    pipeline = settings.multimodal.pipeline
    figures = {"pipeline": pipeline, "data": data, "workers": workers, "batch_size": size}
    rows = {
        "Pipeline": pipeline,
        "Data": data or "synthetic",
        "Device": f"cpu, {usable_cores()} cores, {workers} worker processes",
        "Batches": f"{size}, in {settings.model.mode} mode",
        **speed.rows(),
        "Peak memory": speed.memory_text(" in this process, mapped files included"),
    }
    return _Result({**figures, **asdict(speed)}, rows)


class _Timer:
    """Times a loader's start and then its epochs. Make it before any data is generated or read."""

    def __init__(self, is_synthetic: bool) -> None:
        self._is_synthetic = is_synthetic
        self._memory_of_imports = _peak_memory_mb()

    def start(self) -> None:
        self._start = time.perf_counter()

    def warm_up(self, loader: Iterable[object], device: torch.device) -> None:
        """Go through the first epoch of a loader that has just been made."""
        self._startup_seconds = time.perf_counter() - self._start
        batches = iter(loader)
        next(batches)
        wait_for(device)
        self._first_batch_seconds = time.perf_counter() - self._start
        for _ in batches:
            pass

    def time_epochs(
        self,
        load_epoch: Callable[[], int],
        device: torch.device,
        wanted: int | None,
        epochs_ahead: float = 0.0,
    ) -> tuple[int, Speed]:
        """Return how many epochs were timed, and their speed. `load_epoch` counts its images.

        Unless a number is `wanted`, go on until the `epochs_ahead` that the loader may have
        prepared beforehand no longer matter.
        """

        def is_enough(epochs: int, seconds: float) -> bool:
            if wanted:
                return epochs == wanted
            is_fair = epochs >= _HEAD_STARTS * epochs_ahead and seconds >= _LEAST_SECONDS
            return epochs >= _LEAST_EPOCHS and (is_fair or seconds >= _ENOUGH_SECONDS)

        wait_for(device)
        start, epochs, images = time.perf_counter(), 0, 0
        while not is_enough(epochs, time.perf_counter() - start):
            images += load_epoch()
            epochs += 1
        wait_for(device)
        seconds, peak_mb = time.perf_counter() - start, _peak_memory_mb()
        return epochs, Speed(
            synthetic=self._is_synthetic,
            images=images,
            seconds=seconds,
            images_per_second=images / seconds,
            startup_seconds=self._startup_seconds,
            first_batch_seconds=self._first_batch_seconds,
            peak_memory_mb=peak_mb,
            peak_memory_beyond_imports_mb=peak_mb - self._memory_of_imports,
        )


def _peak_memory_mb() -> float:
    """Return the most that this process has held at once."""
    if sys.platform != "linux":
        return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / _MB
    # On Linux, `ru_maxrss` starts at the peak of the parent process.
    with open("/proc/self/status") as status:
        kib = next(int(line.split()[1]) for line in status if line.startswith("VmHWM"))
    return 1024 * kib / _MB
