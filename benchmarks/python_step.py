"""Time a training step of pure Python beside a loader, in its own process and in another.

The step holds the GIL throughout, which is the worst case for a loader on threads. The other
process makes the same batches at the step's own pace, but sends none, so it shows what sharing the
cores alone costs. A step's time includes its wait for a batch.
"""

from __future__ import annotations

import argparse
import json
import multiprocessing
import sys
import tempfile
import time
from pathlib import Path

from common import RELEASE, copied_dataset, hardware, released_source, run_trial, spread

from yolo_data import Loader

STEP_SECONDS = 0.1


def training_step():
    """Count processor time, so that the step is as long on a machine whose speed swings."""
    end = time.thread_time() + STEP_SECONDS
    while time.thread_time() < end:
        sum(number % 7 for number in range(2000))


def epochs_of(trial):
    """Yield the length of an epoch, and then once for each batch."""
    options = {"batch_size": trial["batch_size"], "num_workers": trial.get("workers")}
    with Loader(trial["data"], device=trial["device"], **options) as loader:
        yield len(loader)
        while True:
            yield from (0 for _ in loader)


def serve(trial, pipe):
    for answer in epochs_of(trial):
        pipe.send(answer)
        if not pipe.recv():
            return


def from_another_process(trial):
    context = multiprocessing.get_context("spawn")
    ours, theirs = context.Pipe()
    process = context.Process(target=serve, args=(trial, theirs))
    process.start()
    try:
        while True:
            yield ours.recv()
            ours.send(True)
    finally:
        ours.send(False)
        process.join()


def measure(trial):
    batches = from_another_process(trial) if trial["is_apart"] else epochs_of(trial)
    steps = next(batches)

    def step_ms(epochs):
        start = time.perf_counter()
        for _ in range(steps * epochs):
            next(batches)
            training_step()
        return 1000 * (time.perf_counter() - start) / (steps * epochs)

    step_ms(1)  # To warm up.
    figures = {"step_ms": step_ms(trial["epochs"])}
    batches.close()
    return figures


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("data", help="a dataset of real photographs")
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--batch-sizes", type=int, nargs="+", default=[16, 64])
    parser.add_argument("--files", type=int, default=1024)
    parser.add_argument("--trials", type=int, default=5)
    arguments = parser.parse_args()
    print(hardware(arguments.device))
    print(
        "\n| Loader | Batch | ms, same process | ms, another process | Ratio |\n" + "|---" * 5 + "|"
    )
    with tempfile.TemporaryDirectory() as folder:
        scratch = Path(folder)
        dataset = copied_dataset(arguments.data, scratch / "data", arguments.files)
        shared = {**dataset, "device": arguments.device}
        sources = {"yolo_data": None}
        if source := released_source(scratch):
            sources[f"Release {RELEASE}"] = source
        for batch_size in arguments.batch_sizes:
            for name, source in sources.items():
                trial = {**shared, "source": source, "batch_size": batch_size}
                trial["epochs"] = -(-batch_size // 32)  # Many steps, whatever the batch size.
                print_row(name, trial, arguments.trials, scratch)


def print_row(name, trial, count, scratch):
    def step_ms(is_apart):
        return run_trial({**trial, "is_apart": is_apart}, scratch, Path(__file__).name)["step_ms"]

    same, apart = zip(*((step_ms(False), step_ms(True)) for _ in range(count)))
    ratios = [a / b for a, b in zip(same, apart)]
    cells = (name, trial["batch_size"], spread(same, ".0f"), spread(apart, ".0f"))
    print(f"| {' | '.join(map(str, cells))} | {spread(ratios, '.2f')} |", flush=True)


if __name__ == "__main__":
    if sys.argv[1:] and sys.argv[1].startswith("{"):  # A trial, from `run_trial`.
        print(json.dumps(measure(json.loads(sys.argv[1]))))
    else:
        main()
