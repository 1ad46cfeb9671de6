"""Starting servers on loopback: `yolo-data serve`, and slow stores."""

from __future__ import annotations

import os
import subprocess
import sys
from contextlib import ExitStack, contextmanager
from pathlib import Path
from unittest import mock

import psutil

HERE = Path(__file__).parent


@contextmanager
def serving(data, keys: dict, device: str = "cpu", program=("-m", "yolo_data")):
    """Give the server's address, and its process. No cap on its memory makes a client wait."""
    options = ["--port", 0, "--device", device, "--max-memory-gb", "inf"]
    options += [item for pair in keys.items() for item in pair]
    command = [sys.executable, *program, "serve", *map(str, [data, *options])]
    with psutil.Popen(command, stdout=subprocess.PIPE, text=True) as process:
        try:
            yield process.stdout.readline().split()[-1], process
        finally:
            process.terminate()


@contextmanager
def _slow_server(*arguments):
    command = [sys.executable, HERE / "slow_servers.py", *arguments]
    without_proxy = mock.patch.dict(os.environ, no_proxy="127.0.0.1")
    with without_proxy, subprocess.Popen(command, stdout=subprocess.PIPE) as process:
        try:
            yield f"http://127.0.0.1:{int(process.stdout.readline())}"
        finally:
            process.kill()


def slow_web_server(folder: Path):
    """Give the URL of the folder."""
    return _slow_server("files", folder)


@contextmanager
def slow_minio(scratch: Path, folders: list[Path]):
    """Upload the folders, and give their URLs."""
    sys.path.append(str(HERE.parent.parent))
    from tests.storage.stores import Minio

    with ExitStack() as stack:
        minio = Minio(scratch)
        minio.start()
        stack.callback(minio.kill)
        stack.enter_context(mock.patch.dict(os.environ, minio.environment))
        urls = [minio.upload(folder) for folder in folders]
        relay = stack.enter_context(_slow_server("relay", minio.address.split(":")[1]))
        os.environ["AWS_ENDPOINT_URL"] = relay
        yield urls
