"""Time a training step of pure Python beside a loader, in its own process and in another.

The step holds the GIL throughout, which is the worst case for a loader on threads. The other
process makes the same batches at the step's own pace, but sends none, so it shows what sharing the
cores alone costs. A step's time includes its wait for a batch.
"""

from __future__ import annotations

import time
from functools import partial

from harness.contenders import UNCACHED
from harness.inputs import copied_dataset
from harness.options import Parser
from harness.tables import print_heading, print_row, spread
from harness.timing import in_new_process, in_turns, process_context, ratios, timed

from yolo_data import Loader

STEP_SECONDS = 0.1


def training_step():
    """Count processor time, so that the step is as long on a machine whose speed swings."""
    end = time.thread_time() + STEP_SECONDS
    while time.thread_time() < end:
        sum(number % 7 for number in range(2000))


def epochs_of(make_loader):
    """Yield the length of an epoch, and then once for each batch."""
    with make_loader() as loader:
        yield len(loader)
        while True:
            yield from (0 for _ in loader)


def serve(make_loader, pipe):
    for answer in epochs_of(make_loader):
        pipe.send(answer)
        if not pipe.recv():
            return


def from_another_process(make_loader):
    context = process_context()
    ours, theirs = context.Pipe()
    process = context.Process(target=serve, args=(make_loader, theirs))
    process.start()
    try:
        while True:
            yield ours.recv()
            ours.send(True)
    finally:
        ours.send(False)
        process.join()


def step_ms(batches_of, make_loader, epochs):
    def step():
        next(batches)
        training_step()

    batches = batches_of(make_loader)
    steps = next(batches)
    timed(step, calls=steps)  # To warm up.
    timing = timed(step, calls=steps * epochs)
    batches.close()
    return 1000 / timing.rate


def main():
    parser = Parser(__doc__, device="cpu", files=1024, trials=5)
    parser.option("batch_sizes", [16, 64], "a row for each", tiny=[16], type=int, nargs="+")
    with parser.running() as options:
        folder = copied_dataset(options.data, options.scratch / "data", options.files).folder
        print_heading("Batch size", "ms per step", "With the loader in another process", "Ratio")
        for batch_size in options.batch_sizes:
            loader = partial(Loader, folder, UNCACHED, device=options.device, batch_size=batch_size)
            epochs = -(-batch_size // 32)  # Many steps, whatever the batch size.
            runs = {
                batches_of: partial(in_new_process, step_ms, batches_of, loader, epochs)
                for batches_of in (epochs_of, from_another_process)
            }
            same, apart = in_turns(runs, options.trials).values()
            cells = spread(same, ".0f"), spread(apart, ".0f"), spread(ratios(same, apart), ".2f")
            print_row(batch_size, *cells)


if __name__ == "__main__":
    main()
