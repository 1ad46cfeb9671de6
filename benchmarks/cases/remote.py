"""Batches from the service, and files from servers. The servers share these cores."""

from __future__ import annotations

import shutil
from functools import partial

from harness.contenders import UNCACHED
from harness.servers import serving, slow_minio, slow_web_server

from cases.bench import Bench, Comparison
from cases.files import KINDS
from yolo_data.service import RemoteLoader


def beside_local(work: str, make_loader, kind: str, keys, bench: Bench) -> Comparison:
    local = bench.epochs(partial(bench.loader, kind, keys))
    return Comparison(work, bench.epochs(make_loader), "A local `Loader`", local)


def service(kind: str, size: int, bench: Bench):
    keys = {**UNCACHED, "model.image_size": size, "dataset.task": KINDS[kind].task}
    address, _ = bench.stack.enter_context(serving(bench.dataset(kind).folder, keys))
    make = partial(RemoteLoader, address, batch_size=bench.options.batch_size, verbose=False)
    work = f"`RemoteLoader` at {size} px, {KINDS[kind].title}"
    return beside_local(work, make, kind, keys, bench)


def from_store(name: str, url: str, bench: Bench) -> Comparison:
    work = f"Loose files on {name}, at 20 ms a request"
    return beside_local(work, partial(bench.loader, "photos", data=url), "photos", None, bench)


def web_server(bench: Bench):
    folder = bench.dataset("photos").folder
    address = bench.stack.enter_context(slow_web_server(folder.parent))
    return from_store("a web server", f"{address}/{folder.name}", bench)


def minio(bench: Bench):
    if not shutil.which("minio"):
        return None
    folder = bench.dataset("photos").folder
    (url,) = bench.stack.enter_context(slow_minio(bench.options.scratch, [folder]))
    return from_store("MinIO", url, bench)


CASES = {
    "service/640": partial(service, "photos", 640),
    "service/320-masks": partial(service, "segment", 320),
    "storage/web": web_server,
    "storage/minio": minio,
}
