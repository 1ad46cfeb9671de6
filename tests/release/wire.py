"""A server process, and a client that speaks as the release's does, in plain Arrow Flight."""

import json
import os
import subprocess
import sys
from contextlib import closing, contextmanager
from pathlib import Path

import numpy as np
import pyarrow
from pyarrow import flight

import yolo_data

from .datasets import SMALL, write_dataset

DAMAGED = "images/val/i.png"
_TOKEN = "a-token-for-tests"
_SECONDS = 120
# Floats must still travel as bytes. Few rows make some samples lose boxes.
_KEYS = {
    "model.image_size": 24,
    "model.micro_batch_size": 3,
    "model.uint_io": False,
    "dataset.max_bbox_per_scale": 2,
}


def encoded(**content):
    return json.dumps({"version": 1, **content}, sort_keys=True)


class Client:
    def __init__(self, connection, token=_TOKEN):
        self.connection = connection
        headers = [(b"authorization", f"Bearer {token}".encode())]
        self._options = flight.FlightCallOptions(timeout=_SECONDS, headers=headers)

    def actions(self):
        return sorted(action.type for action in self.connection.list_actions(self._options))

    def act(self, action, request=""):
        results = self.connection.do_action((action, request.encode()), self._options)
        return b"".join(result.body.to_pybytes() for result in results).decode()

    def get(self, ticket):
        """Return a table of the samples, and the remarks by the row that they came with."""
        reader = self.connection.do_get(flight.Ticket(ticket.encode()), self._options)
        messages, remarks = [], {}
        for chunk in reader:
            if chunk.app_metadata:
                remarks[sum(map(len, messages))] = json.loads(chunk.app_metadata.to_pybytes())
            messages.append(chunk.data)
        return pyarrow.Table.from_batches(messages, reader.schema), remarks


def arrays_in(table, description):
    """Return a table's columns in the shapes of a batch."""
    shapes = [description["image_shape"][1:], (description["max_bbox"], 5), (2,), ()]
    return [
        np.concatenate([chunk.flatten().to_numpy() for chunk in column.chunks]).reshape(-1, *shape)
        for column, shape in zip(table.columns, shapes)
    ]


@contextmanager
def served(folder):
    """Serve a dataset with one damaged image on loopback, and give a Client."""
    data = write_dataset(folder / "served", SMALL)
    (data / DAMAGED).write_bytes((data / DAMAGED).read_bytes()[:100])
    command = [sys.executable, "-m", "yolo_data", "serve", "--data", str(data), "--device", "cpu"]
    command += ["--host", "127.0.0.1", "--port", "0"]
    command += [str(word) for pair in _KEYS.items() for word in pair]
    environment = {
        **os.environ,
        "PYTHONPATH": str(Path(yolo_data.__file__).parent.parent),
        "YOLO_DATA_CACHE": str(folder / "server-cache"),
        "YOLO_DATA_TOKEN": _TOKEN,
    }
    options = [("grpc.enable_http_proxy", 0)]
    with subprocess.Popen(command, cwd=folder, env=environment, stdout=subprocess.PIPE) as server:
        try:
            line = server.stdout.readline().decode()
            assert line, "The server did not start."
            with closing(flight.connect(line.split()[-1], generic_options=options)) as connection:
                yield Client(connection)
        finally:
            server.kill()
