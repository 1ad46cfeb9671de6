"""Time training epochs in Ultralytics' trainer with each loader, and the wait for data in them.

    python benchmarks/training_epoch.py path/to/coco128 --device cuda:0

The wait runs from the end of one step until the next batch is on the device as floats:
fetching, adapting, copying and converting all count. On a GPU it is taken between events on the
trainer's stream, so it is time for which the GPU had no training to do.
"""

from __future__ import annotations

import statistics
import time

import torch
from harness.inputs import copied_dataset
from harness.options import Parser
from harness.peer import LOADERS, trainer_class
from harness.tables import print_heading, print_row, spread, usable_cores
from harness.timing import in_new_process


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


def main() -> None:
    sizes = {"image_size": 640, "batch_size": 64, "files": 12_800, "epochs": 3}
    parser = Parser(__doc__, LOADERS, device="cuda:0", **sizes)
    parser.option("model", "yolo11n.yaml", "as Ultralytics names it")
    parser.option("workers", usable_cores(), "for each loader")
    parser.if_tiny(files=8)
    with parser.running("ultralytics") as options:
        precision = precision_on(options.device)
        print(f"{options.model} at {options.image_size} px, in {precision}:\n")
        copy = copied_dataset(options.data, options.scratch / "data", options.files)
        manifest = copy.folder / "data.yaml"
        manifest.write_text(f"train: images\nval: images\nnc: {copy.classes}\n")
        overrides = {
            "data": str(manifest),
            "project": str(options.scratch / "runs"),
            "model": options.model,
            "device": options.device,
            "imgsz": options.image_size,
            "batch": options.batch_size,
            "workers": options.workers,
            "epochs": 1 + options.epochs,
            "amp": precision,
            "deterministic": False,
            "cache": False,
            "close_mosaic": 0,
            **dict.fromkeys(("val", "save", "plots"), False),
        }
        print_heading("Loader", "Epoch, s", "images/s", "Waiting for data")
        for loader in options.only:
            seconds, waits = zip(*in_new_process(timed_epochs, loader, overrides))
            rate, waiting = options.files / statistics.median(seconds), sum(waits) / sum(seconds)
            print_row(loader, spread(seconds, ".1f"), f"{rate:.0f}", f"{waiting:.1%}")


if __name__ == "__main__":
    main()
