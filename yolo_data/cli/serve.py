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

_DEFAULT = "(default: %(default)s)"
_POLL_SECONDS = 0.2  # A signal that lands on one of gRPC's threads does not wake this one.


def add_arguments(parser: argparse.ArgumentParser) -> None:
    options.add_data_options(parser, DEFAULT_CONFIG)
    add, limits = parser.add_argument, ServerLimits
    add(
        "--host",
        default=LOOPBACK,
        help=f"the address to listen on. Any but loopback needs a token. {_DEFAULT}",
    )
    add("--port", type=int, default=DEFAULT_PORT, help=f"0 takes any free port {_DEFAULT}")
    add("--device", default="auto", help=f"auto, cpu, cuda or cuda:N {_DEFAULT}")
    add("--num-workers", type=int, metavar="N", help="threads per client (default: one per core)")
    add("--token-file", metavar="FILE", help=f"holds the token (default: read ${TOKEN_VARIABLE})")
    add("--tls-cert", metavar="FILE", help="a PEM certificate chain, which turns on TLS")
    add("--tls-key", metavar="FILE", help="the certificate's PEM key")
    add("--max-batch-size", type=int, default=limits.max_batch_size, metavar="N", help=_DEFAULT)
    add("--max-clients", type=int, default=limits.max_clients, metavar="N", help=_DEFAULT)
    add(
        "--max-memory-gb",
        type=float,
        metavar="GB",
        help="the memory for all clients together (default: 40%% of what is free)",
    )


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
