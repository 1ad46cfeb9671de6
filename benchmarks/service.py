"""Measure the service on loopback: its transport, its rate beside a Loader's, and its memory."""

from __future__ import annotations

import argparse
import os
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from functools import partial
from pathlib import Path

import psutil
from common import copied_dataset, hardware, spread

from yolo_data import Loader, cli, load_config
from yolo_data.service import RemoteLoader
from yolo_data.service.client_stream import ClientStream

CLIENTS = 8
REPLAYED_BATCHES = 8  # More than the processor's caches hold.


def parse_arguments():
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("data", help="a dataset of real photographs, which is copied and left unchanged")
    add("--parts", nargs="+", default=list(PARTS), choices=list(PARTS))
    add("--device", default="cpu", help="of the servers, the clients and the local loader")
    add("--files", type=int, default=1024)
    add("--image-size", type=int, default=640)
    add("--batch-size", type=int, default=16)
    add("--epochs", type=int, default=2, help="timed in each trial, after one to warm up")
    add("--trials", type=int, default=3)
    return parser.parse_args()


def replay_batches():
    """Make a server send its first few batches again and again, so that it only sends."""
    make, made = ClientStream.batch, []

    def batch(stream, ticket, number, is_wanted):
        if len(made) < REPLAYED_BATCHES:
            made.append(make(stream, ticket, number, is_wanted))
        else:
            stream._prefetcher.stop()
        position = ticket.position.advanced(stream._stages.share.steps, by=number)
        old = made[position.step % len(made)]
        metadata = replace(old.metadata, epoch=position.epoch, step=position.step)
        return old._replace(metadata=metadata)

    ClientStream.batch = batch


@contextmanager
def server(arguments, replays=False):
    """Give a server process's address, and the process."""
    program = [__file__, "--replay"] if replays else ["-m", "yolo_data"]
    options = ["--port", 0, "--device", arguments.device, "model.image_size", arguments.image_size]
    options += ["--max-memory-gb", "inf"]  # So that all clients work at once.
    command = [sys.executable, *program, "serve", arguments.data, *map(str, options)]
    with psutil.Popen(command, stdout=subprocess.PIPE, text=True) as process:
        try:
            yield process.stdout.readline().split()[-1], process
        finally:
            process.terminate()


def run_epoch(loader):
    for batch in loader:
        last = batch
    last.images[0, 0, 0, 0].item()  # On a GPU, wait until it is usable.
    return sum(tensor.element_size() * tensor.numel() for tensor in last) * len(loader)


def trial(make_loader, arguments, servers=()):
    """Return images/s, GB/s, and the CPU ms an image of this process and of the servers."""

    def clocks():
        served = sum(sum(process.cpu_times()[:2]) for process in servers)
        return time.perf_counter(), time.process_time(), served

    with make_loader(device=arguments.device, batch_size=arguments.batch_size) as loader:
        run_epoch(loader)
        before = clocks()
        byte_count = sum(run_epoch(loader) for _ in range(arguments.epochs))
        seconds, here, there = (now - then for now, then in zip(clocks(), before))
    images = arguments.epochs * len(loader) * loader.batch_size
    return images / seconds, byte_count / seconds / 1e9, 1e3 * here / images, 1e3 * there / images


def print_table(trials_by_name):
    print("\n| | images/s | GB/s | client's CPU ms an image | servers' CPU ms an image |")
    print("|---" * 5 + "|")
    for name, trials in trials_by_name.items():
        cells = map(spread, zip(*trials), (".0f", ".2f", ".2f", ".2f"))
        print(f"| {name} | {' | '.join(cells)} |")


def transport(arguments):
    with server(arguments, replays=True) as (address, process):
        remote = partial(RemoteLoader, address)
        trials = [trial(remote, arguments, [process]) for _ in range(arguments.trials)]
    print_table({"Transport alone": trials})


def rate(arguments):
    cfg = load_config(None, ["model.image_size", arguments.image_size])
    with server(arguments) as first, server(arguments) as second:
        addresses, processes = zip(first, second)
        contenders = {
            "Local": (partial(Loader, arguments.data, cfg), ()),
            "One server": (partial(RemoteLoader, addresses[0]), processes[:1]),
            "Two servers": (partial(RemoteLoader, addresses), processes),
        }
        rounds = [
            [trial(make, arguments, servers) for make, servers in contenders.values()]
            for _ in range(arguments.trials)
        ]
    print_table(dict(zip(contenders, zip(*rounds))))
    for place, name in list(enumerate(contenders))[1:]:
        shares = [trials[place][0] / trials[0][0] for trials in rounds]
        print(f"\n{name}: {spread(shares, '.0%')} of the local rate, on the same cores")


def memory(arguments):
    """Each client takes half of each epoch, under a seed of its own."""
    options = {"device": arguments.device, "batch_size": arguments.batch_size, "world_size": 2}
    with server(arguments) as (address, process), ExitStack() as stack:
        threads = stack.enter_context(ThreadPoolExecutor(CLIENTS))
        loaders = [
            stack.enter_context(RemoteLoader(address, seed=seed, rank=seed % 2, **options))
            for seed in range(CLIENTS)
        ]
        print(f"\n| Epochs of {CLIENTS} clients | GB sent | server's MB | all clients' MB |")
        print("|---" * 4 + "|")
        sent = 0
        for epoch in range(arguments.epochs + 3):
            sent += sum(threads.map(run_epoch, loaders)) if epoch else 0
            there, here = (each.memory_info().rss / 1e6 for each in (process, psutil.Process()))
            print(f"| {epoch} | {sent / 1e9:.1f} | {there:.0f} | {here:.0f} |")


PARTS = {"transport": transport, "rate": rate, "memory": memory}


def main():
    arguments = parse_arguments()
    print(hardware(arguments.device, "pyarrow"))
    print(f"{arguments.files} files at {arguments.image_size} px. Median (range):")
    with tempfile.TemporaryDirectory() as folder:
        os.environ["YOLO_DATA_CACHE"] = str(Path(folder, "cache"))
        copy = copied_dataset(arguments.data, Path(folder, "data"), arguments.files)
        arguments.data = copy["data"]
        for name in arguments.parts:
            PARTS[name](arguments)


if __name__ == "__main__":
    if sys.argv[1:2] == ["--replay"]:
        replay_batches()
        sys.exit(cli.main(sys.argv[2:]))
    main()
