"""Measure the service on loopback: its transport, its rate beside a Loader's, and its memory."""

from __future__ import annotations

import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from dataclasses import replace
from functools import partial

import psutil
from harness.contenders import UNCACHED
from harness.inputs import copied_dataset
from harness.options import Parser
from harness.servers import serving
from harness.tables import print_heading, print_row, spread
from harness.timing import in_turns, ratios, timed

from yolo_data import Loader, cli
from yolo_data.service import RemoteLoader
from yolo_data.service.clients import ClientStream

CLIENTS = 8
REPLAYED_BATCHES = 8  # More than the processor's caches hold.


def replay_batches():
    """Make a server send its first few batches again and again, so that it only sends."""
    make, made = ClientStream.batch, []

    def batch(stream, ticket, number, is_cancelled):
        if len(made) < REPLAYED_BATCHES:
            made.append(make(stream, ticket, number, is_cancelled))
        else:
            stream._prefetcher.stop()
        position = ticket.position.advanced(stream._stages.share.steps, by=number)
        old = made[position.step % len(made)]
        metadata = replace(old.metadata, epoch=position.epoch, step=position.step)
        return old._replace(metadata=metadata)

    ClientStream.batch = batch


def server(options, replays=False):
    program = [__file__, "--replay"] if replays else ["-m", "yolo_data"]
    return serving(options.data, options.keys, options.device, program)


def run_epoch(loader):
    for batch in loader:
        last = batch
    last.images[0, 0, 0, 0].item()  # On a GPU, wait until it is usable.
    return sum(tensor.element_size() * tensor.numel() for tensor in last) * len(loader)


def trial(make_loader, options):
    """Return the timing of whole epochs, and the GB of one sample."""
    with make_loader(device=options.device, batch_size=options.batch_size) as loader:
        samples = len(loader) * loader.batch_size
        gigabytes = run_epoch(loader) / samples / 1e9
        return timed(partial(run_epoch, loader), calls=options.epochs, items=samples), gigabytes


def compare(loaders: dict, options) -> dict:
    """Print a table, and return the rates of each loader."""
    runs = {name: partial(trial, make, options) for name, make in loaders.items()}
    print_heading("", "images/s", "GB/s", "The client's processor ms per image", "The servers'")
    rates = {}
    for name, trials in in_turns(runs, options.trials).items():
        rates[name] = [timing.rate for timing, _ in trials]
        print_row(
            name,
            spread(rates[name], ",.0f"),
            spread((timing.rate * gigabytes for timing, gigabytes in trials), ".2f"),
            spread((timing.processor_ms for timing, _ in trials), ".2f"),
            spread((timing.children_ms for timing, _ in trials), ".2f"),
        )
    return rates


def transport(options):
    with server(options, replays=True) as (address, _):
        compare({"The transport alone": partial(RemoteLoader, address)}, options)


def rate(options):
    with server(options) as (first, _), server(options) as (second, _):
        loaders = {
            "Local": partial(Loader, options.data, options.keys),
            "One server": partial(RemoteLoader, first),
            "Two servers": partial(RemoteLoader, [first, second]),
        }
        rates = compare(loaders, options)
    local = rates.pop("Local")
    for name, remote in rates.items():
        print(f"\n{name}: {spread(ratios(remote, local), '.0%')} of the local rate.")


def memory(options):
    """Each client takes half of each epoch, under a seed of its own."""
    shared = {"device": options.device, "batch_size": options.batch_size, "world_size": 2}
    with server(options) as (address, process), ExitStack() as stack:
        threads = stack.enter_context(ThreadPoolExecutor(CLIENTS))
        loaders = [
            stack.enter_context(RemoteLoader(address, seed=seed, rank=seed % 2, **shared))
            for seed in range(CLIENTS)
        ]
        print_heading(f"Epochs of {CLIENTS} clients", "GB sent", "The server's MB", "The clients'")
        sent = 0
        for epoch in range(options.epochs + 3):
            sent += sum(threads.map(run_epoch, loaders)) if epoch else 0
            there, here = (each.memory_info().rss / 1e6 for each in (process, psutil.Process()))
            print_row(epoch, f"{sent / 1e9:.1f}", f"{there:.0f}", f"{here:.0f}")


PARTS = {"transport": transport, "rate": rate, "memory": memory}


def main():
    sizes = {"files": 1024, "image_size": 640, "batch_size": 16, "epochs": 2, "trials": 3}
    with Parser(__doc__, PARTS, device="cpu", **sizes).running("pyarrow") as options:
        options.data = copied_dataset(options.data, options.scratch / "data", options.files).folder
        options.keys = {**UNCACHED, "model.image_size": options.image_size}
        for name in options.only:
            PARTS[name](options)
            print()


if __name__ == "__main__":
    if sys.argv[1:2] == ["--replay"]:
        replay_batches()
        sys.exit(cli.main(sys.argv[2:]))
    main()
