"""`yolo-data serve`: batches for RemoteLoaders."""

from __future__ import annotations

import argparse
import os
import signal
import sys
import time

from yolo_data.cli import options
from yolo_data.config import load_config
from yolo_data.service.access import Certificate, Endpoint, Token
from yolo_data.service.clients import ServerLimits
from yolo_data.service.served_data import ServedData

_POLL_SECONDS = 0.2  # A signal that lands on one of gRPC's threads does not wake this one.


def serve_command(arguments: argparse.Namespace) -> None:
    from yolo_data.service.server import Server  # It imports pyarrow.

    data, cfg = options.required_data(arguments), load_config(arguments.config, arguments.overrides)
    certificate = Certificate.read(arguments.tls_cert, arguments.tls_key)
    token = Token.find(arguments.token_file)
    endpoint = Endpoint(arguments.host, arguments.port, token, certificate, arguments.no_tls)
    limits = ServerLimits(
        arguments.num_workers,
        arguments.max_batch_size,
        arguments.max_clients,
        arguments.max_memory_gb,
    )
    usual_handler = signal.signal(signal.SIGTERM, lambda number, frame: sys.exit(0))
    server = None
    try:
        served = ServedData(data, cfg, arguments.device, arguments.num_workers)
        server = Server(served, endpoint, limits)
        modes = " and ".join(served.modes)
        print(f"Serving {modes} batches from {served.device} at {server.address}", flush=True)
        while True:  # Until SIGTERM or Ctrl-C.
            time.sleep(_POLL_SECONDS)
    finally:
        if server and not server.close():
            os._exit(0)  # Flight cannot cancel a call, and would wait for it again at exit.
        signal.signal(signal.SIGTERM, usual_handler)
