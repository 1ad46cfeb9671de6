"""Serve batches to RemoteLoaders, by Apache Arrow Flight."""

from __future__ import annotations

import argparse
import os
import signal
import sys
import time
from typing import Any

from yolo_data.cli import options
from yolo_data.config import DEFAULT_CONFIG, load_config
from yolo_data.service.access import (
    DEFAULT_PORT,
    LOOPBACK,
    TOKEN_VARIABLE,
    Certificate,
    Endpoint,
    Token,
)
from yolo_data.service.clients import ServerLimits
from yolo_data.service.served_data import ServedData

_POLL_SECONDS = 0.2  # A signal that lands on one of gRPC's threads does not wake this one.


def add_arguments(parser: argparse.ArgumentParser) -> None:
    options.add_data_options(parser, DEFAULT_CONFIG)
    add, usual = parser.add_argument, "default: %(default)s"
    add("--host", default=LOOPBACK, help=f"any but loopback needs a token; {usual}")
    add("--port", type=int, default=DEFAULT_PORT, help=f"0 takes any free one; {usual}")
    add("--device", default="auto", help="auto (the default), cpu, cuda or cuda:N")
    add("--num-workers", type=int, metavar="N", help="threads for each client; default: the cores")
    add("--token-file", metavar="FILE", help=f"default: the variable {TOKEN_VARIABLE}")
    add("--tls-cert", metavar="FILE", help="a PEM certificate chain, which turns on TLS")
    add("--tls-key", metavar="FILE", help="its PEM key")
    add("--max-batch-size", type=int, default=ServerLimits.max_batch_size, metavar="N", help=usual)
    add("--max-clients", type=int, default=ServerLimits.max_clients, metavar="N", help=usual)
    add("--max-memory-gb", type=float, metavar="GB", help="for all clients; default: 40%% of free")


def execute(arguments: argparse.Namespace) -> None:
    from yolo_data.service.server import Server  # It imports pyarrow.

    data, cfg = options.required_data(arguments), load_config(arguments.config, arguments.overrides)
    certificate = Certificate.read(arguments.tls_cert, arguments.tls_key)
    endpoint = Endpoint(
        arguments.host, arguments.port, Token.find(arguments.token_file), certificate
    )
    limits = ServerLimits(
        arguments.num_workers,
        arguments.max_batch_size,
        arguments.max_clients,
        arguments.max_memory_gb,
    )
    usual_handler = signal.signal(signal.SIGTERM, lambda number, frame: sys.exit(0))
    try:
        served = ServedData(data, cfg, arguments.device, arguments.num_workers)
        _run(Server(served, endpoint, limits), served)
    finally:
        signal.signal(signal.SIGTERM, usual_handler)


def _run(server: Any, served: ServedData) -> None:
    """Wait for SIGTERM or Ctrl-C."""
    try:
        modes = " and ".join(served.modes)
        print(f"Serving {modes} batches from {served.device} at {server.address}", flush=True)
        while True:
            time.sleep(_POLL_SECONDS)
    finally:
        if not server.close():  # Flight cannot cancel a call, and would wait for it again at exit.
            os._exit(0)
