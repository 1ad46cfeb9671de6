"""`Loader`, on every kind of file and with each of its features."""

from __future__ import annotations

from functools import partial

import numpy as np
import python_step
from harness.contenders import UNCACHED

from cases.bench import Bench, Comparison
from cases.files import KINDS
from yolo_data import Batch, Loader
from yolo_data.integrations.albumentations import hook_for


def from_files(kind, feature, bench: Bench, keys=None, mode="train", **arguments):
    work = ", ".join(filter(None, [mode.capitalize(), KINDS[kind].title, feature]))
    make = partial(bench.loader, kind, keys, mode=mode, **arguments)
    with make() as loader:
        size = loader.cfg.model.image_size
    return Comparison(work, bench.epochs(make), "The decoder", bench.decoder(kind, size))


def tiles(bench: Bench):
    make = partial(bench.loader, "huge", {"dataset.tile_size": 640})
    with make() as loader:
        floor = bench.decoder("huge", None, items=len(loader.index))
    return Comparison("Train, tiles of 4000x3000 JPEGs", bench.epochs(make), "The decoder", floor)


def cached(cache, bench: Bench):
    """The floor copies every image once, on one thread. It mixes and recolours nothing."""
    held = np.ones((bench.options.files, 640, 640, 3), np.uint8)
    batches = np.array_split(held, len(held) // bench.options.batch_size)
    ours = bench.epochs(partial(bench.loader, "photos", {"dataset.train.cache_data": cache}))
    floor = bench.calls(lambda: [len(batch.copy()) for batch in batches], len(held))
    return Comparison(f"Train, `cache_data: {cache}`", ours, "A copy of the pixels", floor)


def hook(bench: Bench):
    import albumentations

    light = [albumentations.HorizontalFlip(), albumentations.RandomBrightnessContrast()]
    return from_files("photos", "a light Albumentations hook", bench, augment=hook_for(light))


def adapted(adapter, bench: Bench, mode="train"):
    def as_floats(batch):
        return batch.images.float().div_(255)

    ours, floor = (
        bench.epochs(partial(bench.loader, "photos", mode=mode, transform=transform))
        for transform in (adapter, as_floats)
    )
    work = f"{mode.capitalize()}, with `{adapter.__name__}()`"
    return Comparison(work, ours, "With only a conversion to floats", floor)


def beside_python(bench: Bench):
    folder = bench.dataset("photos", 2 * bench.options.files).folder
    make = partial(Loader, folder, UNCACHED, device="cpu", batch_size=64, verbose=False)

    def steps(batches_of):
        return 1000 / python_step.step_ms(batches_of, make, epochs=1)

    return Comparison(
        "A step of 100 ms of pure Python, at batch 64",
        partial(steps, python_step.epochs_of),
        "The loader in another process",
        partial(steps, python_step.from_another_process),
        "ms",
        is_slow=True,
    )


_FILES = "photos 420 progressive turned png small 720p 1080p huge segment pose obb"
_MIXING = {f"dataset.train.{key}": 0.5 for key in ("mixup", "cutmix")}
_TILTING = {"dataset.train.degrees": 10, "dataset.train.perspective": 0.0005}
_PASTING = {"dataset.train.copy_paste": 0.5}
_ROOMY = {"dataset.max_bbox_per_scale": 4000}
CASES = {
    **{f"loader/{kind}": partial(from_files, kind, "") for kind in _FILES.split()},
    "loader/crowded": partial(from_files, "crowded", "", keys=_ROOMY),
    "loader/segment-crowded": partial(from_files, "segment-crowded", "", keys=_ROOMY),
    "loader/test": partial(from_files, "photos", "", mode="test"),
    "loader/test-1080p": partial(from_files, "1080p", "", mode="test"),
    "loader/320": partial(from_files, "photos", "at 320 px", keys={"model.image_size": 320}),
    "loader/floats": partial(from_files, "photos", "as floats", keys={"model.uint_io": False}),
    "loader/mixup": partial(from_files, "photos", "mixup and cutmix", keys=_MIXING),
    "loader/perspective": partial(from_files, "photos", "turned and tilted", keys=_TILTING),
    "loader/copy-paste": partial(from_files, "segment", "copy-paste", keys=_PASTING),
    "loader/detr": partial(from_files, "photos", "`training-detr`", recipe="training-detr"),
    "loader/yolov4": partial(
        from_files, "photos", "`training-yolov4p5`", recipe="training-yolov4p5"
    ),
    "loader/tiles": tiles,
    "loader/ram-cache": partial(cached, "ram"),
    "loader/disk-cache": partial(cached, "disk"),
    "loader/hook": hook,
    "loader/to-torchvision": partial(adapted, Batch.to_torchvision),
    "loader/to-transformers": partial(adapted, Batch.to_transformers, mode="test"),
    "loader/python-step": beside_python,
}
