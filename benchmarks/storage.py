"""Time a loader on slow storage, shards and Parquet, each beside the same images in a folder."""

from __future__ import annotations

import argparse
import contextlib
import os
import shutil
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import fsspec
import numpy as np
import psutil
from common import copied_dataset, hardware, spread
from fsspec.implementations.local import LocalFileSystem
from slow_servers import LATENCY_SECONDS

from yolo_data import Loader, open_index
from yolo_data.export import export
from yolo_data.pixels.read_ahead import ReadAhead
from yolo_data.plan.draws import Draws, Stream
from yolo_data.plan.epoch import block_edges
from yolo_data.plan.run_order import in_runs

HERE = Path(__file__).parent
sys.path.append(str(HERE.parent))
from tests.containers import write_parquet  # noqa: E402
from tests.stores import Minio  # noqa: E402

SHARDS = {"dataset.train.shuffle": "shards"}


class SlowStore(LocalFileSystem):
    """A store that costs these cores nothing but the wait."""

    @classmethod
    def _strip_protocol(cls, path):
        return super()._strip_protocol(str(path).replace("slow://store", "", 1) or "/")

    def cat_file(self, path, start=None, end=None):
        time.sleep(LATENCY_SECONDS)
        return super().cat_file(path, start, end)


def timed(data, keys, most_ahead):
    """Return images/s, processor ms per image here and in servers, and the MB read ahead."""

    def processor_seconds():
        servers = psutil.Process().children(recursive=True)
        return np.array([time.process_time(), sum(sum(each.cpu_times()[:2]) for each in servers)])

    most_ahead[0] = 0
    with Loader(data, keys, device="cpu", batch_size=16, verbose=False) as loader:
        sum(1 for _ in loader)
        start, computed, count = time.perf_counter(), processor_seconds(), 0
        while time.perf_counter() - start < 3:
            count += sum(len(batch.images) for batch in loader)
        rate = count / (time.perf_counter() - start)
        return rate, *(1000 * (processor_seconds() - computed) / count), most_ahead[0] / 1e6


def compare(folder, cases, trials):
    """Each case runs between two runs on the folder, and is compared with their mean."""
    most_ahead, run = [0], ReadAhead._run

    def watched(self, fetch):
        most_ahead[0] = max(most_ahead[0], self._byte_count)
        run(self, fetch)

    ReadAhead._run = watched
    rows = {name: [] for name in ["A local folder", *cases]}
    before = timed(folder, None, most_ahead)
    for _ in range(trials):
        for name, case in cases.items():
            own, after = timed(*case, most_ahead), timed(folder, None, most_ahead)
            rows[name].append((2 * own[0] / (before[0] + after[0]), *own))
            rows["A local folder"].append((1, *after))
            before = after
    ReadAhead._run = run
    print("| Source | Ratio to the folder | images/s | Processor ms: loader, servers | MB ahead |")
    for name, figures in rows.items():
        ratios, rates, own, servers, ahead = zip(*figures)
        rest = f"{statistics.median(own):.1f}, {statistics.median(servers):.1f} | {max(ahead):.0f}"
        print(f"| {name} | {spread(ratios, '.2f')} | {spread(rates, '.0f')} | {rest} |")


def server(stack, *arguments):
    process = subprocess.Popen(
        [sys.executable, HERE / "slow_servers.py", *arguments], stdout=subprocess.PIPE
    )
    stack.callback(process.kill)
    return f"http://127.0.0.1:{int(process.stdout.readline())}"


def latency(source, scratch, trials):
    copied_dataset(source, folder := scratch / "data", 1024)
    packed = export(open_index(folder), scratch / "packed", "shards")
    fsspec.register_implementation("slow", SlowStore)
    os.environ["no_proxy"], os.environ["SLOW_FOLDER"] = "127.0.0.1", str(scratch / "slow")
    slow = shutil.copytree(folder, scratch / "copy", copy_function=os.link).rename(scratch / "slow")
    with contextlib.ExitStack() as stack:
        web = server(stack, "files", scratch)
        cases = {
            "A drive": (slow, None),
            "An fsspec store": (f"slow://store{folder}", None),
            "A web server": (f"{web}/data", None),
            "A web server, shards in their order": (f"{web}/packed", SHARDS),
        }
        if shutil.which("minio"):
            minio = Minio(scratch)
            minio.start(), stack.callback(minio.kill), os.environ.update(minio.environment)
            cases["MinIO"] = (minio.upload(folder), None)
            cases["MinIO, shards in their order"] = (minio.upload(packed), SHARDS)
            os.environ["AWS_ENDPOINT_URL"] = server(stack, "relay", minio.address.split(":")[1])
        compare(folder, cases, trials)
    for kind in ("The first", "A cached"):
        os.environ["YOLO_DATA_CACHE"], start = str(scratch / "new"), time.perf_counter()
        open_index(slow, verbose=False)
        print(f"{kind} start of 1,024 images on the drive: {time.perf_counter() - start:.1f} s")
    disk = {"dataset.train.cache_data": "disk"}
    rates = [timed(data, disk, [0])[0] for data in (slow, folder)]
    print(f"A warm disk cache: {rates[0]:.0f} images/s of the drive, {rates[1]:.0f} of the folder")


def containers(source, scratch, trials):
    copied_dataset(source, folder := scratch / "data", 1024)
    index = open_index(folder)
    plain = write_parquet(index, scratch / "plain", 512, "none")
    cases = {
        "Shards": (export(index, scratch / "packed", "shards"), None),
        "Parquet, uncompressed": (plain, None),
        "Parquet, uncompressed, in its order": (plain, SHARDS),
        "Parquet, Snappy, in its order": (write_parquet(index, scratch / "snappy", 100), SHARDS),
    }
    compare(folder, cases, trials)


def max_side(source, scratch, trials):
    copied_dataset(source, folder := scratch / "data", 384, (4000, 3000))
    packed = export(open_index(folder), scratch / "packed", "shards", max_side=640)
    compare(folder, {"Packed at 640 px": (packed, None)}, trials)


def shuffling(source, scratch, trials):
    """Count the classes in a batch, where each run of 100,000 images has one class of 100."""
    count, draws = 100_000, Draws(0, 0, 0)
    print("| Run | Block | Classes in a batch of 64 | In 16 batches |")
    for length, block_size in [(1, 512), (64, 512), (64, 2048), (100, 512), (1000, 512)]:
        runs, edges = np.arange(count) // length, block_edges(count, block_size)
        order = in_runs(draws.permutation(Stream.ORDER, count), runs, edges, draws)
        classes = order[: count // 1024 * 1024] // length * length // 1000
        means = [np.mean([len(set(row)) for row in classes.reshape(-1, n)]) for n in (64, 1024)]
        print(f"| {length} | {block_size} | {means[0]:.1f} | {means[1]:.0f} |")


PARTS = {part.__name__: part for part in (latency, containers, max_side, shuffling)}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", help="a dataset of real photographs, which is left unchanged")
    parser.add_argument("--only", choices=PARTS, nargs="+", default=list(PARTS))
    parser.add_argument("--trials", type=int, default=5)
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as top:
        if "latency" in arguments.only and "slow_drive" not in os.environ.get("LD_PRELOAD", ""):
            library = f"{top}/slow_drive.so"
            subprocess.run(
                ["cc", "-shared", "-fPIC", "-w", HERE / "slow_drive.c", "-o", library], check=True
            )
            again = subprocess.run(
                [sys.executable, *sys.argv], env={**os.environ, "LD_PRELOAD": library}
            )
            sys.exit(again.returncode)
        for name in arguments.only:
            with tempfile.TemporaryDirectory(dir=top) as scratch:
                os.environ["YOLO_DATA_CACHE"] = f"{scratch}/cache"
                PARTS[name](arguments.data, Path(scratch), arguments.trials)
    print(hardware("cpu", "fsspec", "pyarrow"))


if __name__ == "__main__":
    main()
