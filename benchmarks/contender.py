"""Time one loader in this process, and print its figures as JSON. The benchmarks run it."""

from __future__ import annotations

import json
import sys
import time
from pathlib import Path

import psutil
import torch
from peer import hide_albumentations


def task_keys(trial):
    """Give none for plain detection, since release 0.2.0 knows none."""
    if (trial.get("task", "detect"), trial.get("copy_paste", 0)) == ("detect", 0):
        return []
    return ["dataset.task", trial["task"], "dataset.train.copy_paste", trial["copy_paste"]]


def ours(trial):
    from yolo_data import Loader, load_config

    def build():
        split = "train" if trial["mode"] == "train" else "test"
        keys = [f"dataset.{split}.cache_data", trial["cache"]]
        keys += [*task_keys(trial), *trial.get("keys", []), "dataset.train.mixup"]
        cfg = load_config(trial.get("recipe"), [*keys, trial.get("mixup", 0)])
        loader = Loader(
            trial["data"],
            cfg,
            mode=trial["mode"],
            batch_size=trial["batch_size"],
            device=trial["device"],
            num_workers=trial["workers"],
        )
        return lambda: (batch.images for batch in loader)

    return build


def ultralytics(trial):
    from ultralytics.cfg import get_cfg
    from ultralytics.data import build_dataloader, build_yolo_dataset

    hide_albumentations()

    def build():
        # Its default augmentation is the recipe of training-640.yaml. It has no cache on a GPU.
        cache = {"false": False, "device": "ram"}.get(trial["cache"], trial["cache"])
        recipe = {key: trial[key] for key in ("mixup", "task", "copy_paste") if key in trial}
        cfg = get_cfg(overrides={"imgsz": 640, "cache": cache, **recipe})
        names = dict(enumerate(map(str, range(trial["classes"]))))
        is_training, device = trial["mode"] == "train", torch.device(trial["device"])
        if device.type == "cuda":  # As its trainer does, or its loader pins memory through GPU 0.
            torch.cuda.set_device(device.index or 0)
        dataset = build_yolo_dataset(
            cfg,
            str(Path(trial["data"], "images")),
            trial["batch_size"],
            {"names": names, "channels": 3, **trial.get("manifest", {})},
            mode="train" if is_training else "val",
            rect=not is_training,  # As its validator does, which gives it fewer pixels to fill.
        )
        loader = build_dataloader(
            dataset, trial["batch_size"], trial["workers"], shuffle=is_training, device=device
        )
        return lambda: (batch["img"].to(device, non_blocking=True) for batch in loader)

    return build


def torchvision(trial):
    from torchvision_detr import data_loader

    def build():
        device, sizes = torch.device(trial["device"]), (trial["batch_size"], trial["workers"])
        loader = data_loader(trial["data"], trial["uses_pil"], *sizes, device.type == "cuda")
        return lambda: (images.to(device, non_blocking=True) for images, _ in loader)

    return build


def peak_resident_mb():
    """Unlike getrusage, this does not count the process that started this one."""
    return int(Path("/proc/self/status").read_text().split("VmHWM:")[1].split()[0]) * 1.024e-3


def processor_seconds():
    process = psutil.Process()
    return sum(sum(each.cpu_times()[:2]) for each in [process, *process.children(recursive=True)])


def measure(trial):
    device = torch.device(trial["device"])
    is_gpu = device.type == "cuda"

    def synchronise():
        if is_gpu:
            torch.cuda.synchronize(device)

    contenders = {"yolo_data": ours, "ultralytics": ultralytics, "torchvision": torchvision}
    build = contenders[trial["contender"]](trial)
    synchronise()
    imports_mb = psutil.Process().memory_full_info().pss / 1e6
    start = time.perf_counter()
    epoch = build()
    startup = time.perf_counter() - start
    warm_up = epoch()
    next(warm_up)
    synchronise()
    first_batch = time.perf_counter() - start
    figures = {
        "startup_seconds": startup,
        "first_batch_seconds": first_batch,
        "imports_mb": imports_mb,
    }
    if not trial["epochs"]:
        return figures
    for _ in warm_up:
        pass

    synchronise()
    start, processor_start = time.perf_counter(), processor_seconds()
    count = epochs = 0
    # On a GPU an epoch can take a tenth of a second, of which a good part was done ahead.
    while epochs < trial["epochs"] or time.perf_counter() - start < trial.get("seconds", 0):
        count += sum(len(images) for images in epoch())
        epochs += 1
    synchronise()
    return {
        "images_per_second": count / (time.perf_counter() - start),
        "processor_ms": 1000 * (processor_seconds() - processor_start) / count,
        "peak_gpu_mb": torch.cuda.max_memory_allocated(device) / 1e6 if is_gpu else 0,
        "peak_resident_mb": peak_resident_mb(),
        **figures,
    }


if __name__ == "__main__":
    print(json.dumps(measure(json.loads(sys.argv[1]))))
