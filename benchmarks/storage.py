"""Time a loader on slow storage, shards and Parquet, each beside the same images in a folder."""

from __future__ import annotations

import contextlib
import os
import shutil
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from unittest import mock

import fsspec
import numpy as np
from fsspec.implementations.local import LocalFileSystem
from harness.contenders import UNCACHED
from harness.inputs import copied_dataset, resized_to
from harness.options import Parser
from harness.servers import slow_minio, slow_web_server
from harness.slow_servers import LATENCY_SECONDS
from harness.tables import print_heading, print_row, spread
from harness.timing import exhaust, timed

from yolo_data import Loader, open_index
from yolo_data.export import export
from yolo_data.pixels.read_ahead import ReadAhead
from yolo_data.plan.epoch import block_edges
from yolo_data.plan.image_order import grouped_order
from yolo_data.plan.random_streams import RandomStreams, Stream

HERE = Path(__file__).parent
sys.path.append(str(HERE.parent))
from tests.reading.container_writers import write_parquet  # noqa: E402

SHARDS = {"dataset.train.shuffle": "shards"}


class SlowStore(LocalFileSystem):
    """A store that costs these cores nothing but the wait."""

    @classmethod
    def _strip_protocol(cls, path):
        return super()._strip_protocol(str(path).replace("slow://store", "", 1) or "/")

    def cat_file(self, path, start=None, end=None):
        time.sleep(LATENCY_SECONDS)
        return super().cat_file(path, start, end)


def measure(data, keys, options):
    """Return the timing of whole epochs, and the most MB that were read ahead."""
    most_ahead, run = 0, ReadAhead._run

    def watched(self, *arguments):
        nonlocal most_ahead
        most_ahead = max(most_ahead, self._byte_count)
        run(self, *arguments)

    cfg = {**UNCACHED, "model.image_size": options.image_size, **(keys or {})}
    watching = mock.patch.object(ReadAhead, "_run", watched)
    with watching, Loader(data, cfg, device="cpu", verbose=False) as loader:
        exhaust(loader)
        timing = timed(lambda: exhaust(loader), options.seconds, items=len(loader.index))
    return timing, most_ahead / 1e6


def compare(folder, cases, options):
    """Each case runs between two runs on the folder, and is compared with their mean."""
    rows = {name: [] for name in ["A local folder", *cases]}
    before, _ = measure(folder, None, options)
    for _ in range(options.trials):
        for name, case in cases.items():
            timing, ahead = measure(*case, options)
            after, ahead_in_folder = measure(folder, None, options)
            rows[name].append((2 * timing.rate / (before.rate + after.rate), timing, ahead))
            rows["A local folder"].append((1, after, ahead_in_folder))
            before = after
    costs = "The loader's processor ms per image", "The servers'", "MB read ahead"
    print_heading("Source", "Share of the folder's rate", "images/s", *costs)
    for name, figures in rows.items():
        shares, timings, ahead = zip(*figures)
        print_row(
            name,
            spread(shares, ".2f"),
            spread((timing.rate for timing in timings), ".0f"),
            f"{statistics.median(timing.processor_ms for timing in timings):.1f}",
            f"{statistics.median(timing.children_ms for timing in timings):.1f}",
            f"{max(ahead):.0f}",
        )


def latency(scratch, options):
    folder = copied_dataset(options.data, scratch / "data", options.files).folder
    packed = export(open_index(folder), scratch / "packed", "shards")
    fsspec.register_implementation("slow", SlowStore)
    os.environ["SLOW_FOLDER"] = str(scratch / "slow")
    slow = shutil.copytree(folder, scratch / "copy", copy_function=os.link).rename(scratch / "slow")
    with contextlib.ExitStack() as stack:
        web = stack.enter_context(slow_web_server(scratch))
        cases = {
            "A drive": (slow, None),
            "An fsspec store": (f"slow://store{folder}", None),
            "A web server": (f"{web}/data", None),
            "A web server, shards in their order": (f"{web}/packed", SHARDS),
        }
        if shutil.which("minio"):
            loose, shards = stack.enter_context(slow_minio(scratch, [folder, packed]))
            cases["MinIO"] = (loose, None)
            cases["MinIO, shards in their order"] = (shards, SHARDS)
        compare(folder, cases, options)
    os.environ["YOLO_DATA_CACHE"] = str(scratch / "new")
    for kind in ("The first", "A cached"):
        seconds = timed(lambda: open_index(slow, verbose=False)).seconds
        print(f"{kind} start of {options.files:,} images on the drive: {seconds:.1f} s")
    disk = {"dataset.train.cache_data": "disk"}
    rates = [measure(data, disk, options)[0].rate for data in (slow, folder)]
    print(f"A warm disk cache: {rates[0]:.0f} images/s of the drive, {rates[1]:.0f} of the folder")


def containers(scratch, options):
    folder = copied_dataset(options.data, scratch / "data", options.files).folder
    index = open_index(folder)
    plain = write_parquet(index, scratch / "plain", 512, "none")
    cases = {
        "Shards": (export(index, scratch / "packed", "shards"), None),
        "Parquet, uncompressed": (plain, None),
        "Parquet, uncompressed, in its order": (plain, SHARDS),
        "Parquet, Snappy, in its order": (write_parquet(index, scratch / "snappy", 100), SHARDS),
    }
    compare(folder, cases, options)


def max_side(scratch, options):
    count, rewrite = options.files * 3 // 8, resized_to(*options.photo_size)
    folder = copied_dataset(options.data, scratch / "data", count, rewrite=rewrite).folder
    packed = export(open_index(folder), scratch / "packed", "shards", max_side=640)
    compare(folder, {"Packed at 640 px": (packed, None)}, options)


def shuffling(scratch, options):
    """Count the classes in a batch, where each run of 100,000 images has one class of 100."""
    count, streams = 100_000, RandomStreams(0, 0, 0)
    print_heading("Run", "Block", "Classes in a batch of 64", "In 16 batches")
    for length, block_size in [(1, 512), (64, 512), (64, 2048), (100, 512), (1000, 512)]:
        runs, edges = np.arange(count) // length, block_edges(count, block_size)
        order = grouped_order(streams.permutation(Stream.ORDER, count), runs, edges, streams)
        classes = order[: count // 1024 * 1024] // length * length // 1000
        means = [np.mean([len(set(row)) for row in classes.reshape(-1, n)]) for n in (64, 1024)]
        print_row(length, block_size, f"{means[0]:.1f}", f"{means[1]:.0f}")


PARTS = {part.__name__: part for part in (latency, containers, max_side, shuffling)}


def run_with_slow_drive():
    """Run this script again, with the library that slows down a folder. Return its status."""
    with tempfile.TemporaryDirectory() as folder:
        library, source = f"{folder}/slow_drive.so", HERE / "harness/slow_drive.c"
        subprocess.run(["cc", "-shared", "-fPIC", "-w", source, "-o", library], check=True)
        environment = {**os.environ, "LD_PRELOAD": library}
        return subprocess.run([sys.executable, *sys.argv], env=environment).returncode


def main():
    parser = Parser(__doc__, PARTS, files=1024, image_size=640, trials=5, seconds=3.0)
    parser.option("photo_size", [4000, 3000], "for max_side", [1000, 750], type=int, nargs=2)
    parser.if_tiny(files=16)
    is_preloaded = "slow_drive" in os.environ.get("LD_PRELOAD", "")
    if "latency" in parser.parse_args().only and not is_preloaded:
        sys.exit(run_with_slow_drive())
    with parser.running("fsspec", "pyarrow") as options:
        for name in options.only:
            with tempfile.TemporaryDirectory(dir=options.scratch) as scratch:
                PARTS[name](Path(scratch), options)
            print()


if __name__ == "__main__":
    main()
