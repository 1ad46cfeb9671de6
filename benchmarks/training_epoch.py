"""Time training epochs in Ultralytics' trainer with each loader, and the wait for data in them.

    python benchmarks/training_epoch.py path/to/coco128 --device cuda:0

The wait runs from the end of one step until the next batch is on the device as floats:
fetching, adapting, copying and converting all count. On a GPU it is taken between events on the
trainer's stream, so it is time for which the GPU had no training to do.
"""

from __future__ import annotations

import argparse
import os
import statistics
import tempfile
import time
from pathlib import Path

import torch
from common import copied_dataset, hardware
from peer import LOADERS, in_new_process, keep_offline, trainer_class


class Moment:
    """When the device reaches this point in its work."""

    def __init__(self, device: torch.device) -> None:
        self.time, self.event = time.perf_counter(), None
        if device.type == "cuda":
            self.event = torch.cuda.Event(enable_timing=True)
            self.event.record(torch.cuda.current_stream(device))

    def seconds_since(self, earlier: Moment) -> float:
        if self.event is None:
            return self.time - earlier.time
        self.event.synchronize()
        return earlier.event.elapsed_time(self.event) / 1000


def timed_epochs(loader: str, overrides: dict) -> list[tuple[float, float]]:
    """Return each epoch's seconds, and those spent waiting, after one epoch to warm up."""
    asked, ready, epochs = [], [], []

    # With "Trainer" in this name, Ultralytics would add its online loggers, such as W&B.
    class Timed(trainer_class(loader)):
        def preprocess_batch(self, batch):
            batch = super().preprocess_batch(batch)
            ready.append(Moment(self.device))
            return batch

        def validate(self):
            return {}, 0.0

        def save_model(self):  # It saves after the last epoch, whatever `save` says.
            return False

        def final_eval(self):
            pass

    def finish_epoch(trainer):
        if trainer.batch_size != overrides["batch"]:  # It halves the batch and carries on.
            raise RuntimeError(f"The GPU ran out of memory with {loader}. Lower --batch-size.")
        waited = sum(end.seconds_since(start) for start, end in zip(asked, ready))
        epochs.append((asked[-1].seconds_since(asked[0]), waited))
        asked.clear(), ready.clear()

    trainer = Timed(overrides=overrides)
    if trainer.device.type == "cpu":  # It turns its workers off there.
        trainer.args.workers = overrides["workers"]
    for event in ("on_train_epoch_start", "on_train_batch_end"):
        trainer.add_callback(event, lambda trainer: asked.append(Moment(trainer.device)))
    trainer.add_callback("on_train_epoch_end", finish_epoch)
    trainer.train()
    return epochs[1:]


def precision_on(device: str) -> str:
    """Never float16, since Ultralytics downloads weights to check it."""
    has_bfloat16 = device != "cpu" and torch.cuda.get_device_capability(device)[0] >= 8
    return "bf16" if has_bfloat16 else "fp32"


def parse_arguments():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    add = parser.add_argument
    add("data", help="a dataset of real photographs, which is copied and left unchanged")
    add("--device", default="cuda:0", help="one GPU, or cpu")
    add("--model", default="yolo11n.yaml")
    add("--image-size", type=int, default=640)
    add("--batch-size", type=int, default=64)
    add("--files", type=int, default=12800)
    add("--workers", type=int, default=len(os.sched_getaffinity(0)), help="for each loader")
    add("--epochs", type=int, default=3, help="timed, after one to warm up")
    return parser.parse_args()


def main() -> None:
    options = parse_arguments()
    device = f"cuda:{options.device}" if options.device.isdecimal() else options.device
    precision = precision_on(device)
    print("| Loader | Epoch s: median (range) | images/s | Waiting for data |\n|---|---|---|---|")
    with tempfile.TemporaryDirectory() as folder:
        scratch = Path(folder)
        classes = copied_dataset(options.data, scratch / "data", options.files)["classes"]
        (scratch / "data/data.yaml").write_text(f"train: images\nval: images\nnc: {classes}\n")
        keep_offline(scratch)
        os.environ["YOLO_DATA_CACHE"] = str(scratch / "cache")
        overrides = {
            "data": str(scratch / "data/data.yaml"),
            "project": str(scratch / "runs"),
            "model": options.model,
            "device": options.device,
            "imgsz": options.image_size,
            "batch": options.batch_size,
            "workers": options.workers,
            "epochs": 1 + options.epochs,
            "amp": precision,
            "deterministic": False,
            "close_mosaic": 0,
            **dict.fromkeys(("val", "save", "plots"), False),
        }
        for loader in LOADERS:
            seconds, waits = zip(*in_new_process(timed_epochs, loader, overrides))
            median = statistics.median(seconds)
            print(
                f"| {loader} | {median:.1f} ({min(seconds):.1f} to {max(seconds):.1f}) "
                f"| {options.files / median:.0f} | {sum(waits) / sum(seconds):.1%} |",
                flush=True,
            )
    work = f"{options.model} at {options.image_size} px, in {precision}"
    print(f"\n{work}. {hardware(device, 'ultralytics')}")


if __name__ == "__main__":
    main()
