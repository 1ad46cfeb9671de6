"""Servers for the tests of the service. They all listen on loopback."""

import json
import time
from contextlib import closing, contextmanager

from tests.helpers import python
from yolo_data import Loader
from yolo_data.service import RemoteLoader
from yolo_data.service.access import Credentials, Endpoint, host_and_port, local_token
from yolo_data.service.clients import ServerLimits
from yolo_data.service.connection import Connection
from yolo_data.service.protocol import VERSION, SampleOptions
from yolo_data.service.served_data import ServedData

SEVERAL_BLOCKS = 1100  # Images. Three blocks, whose edges fall inside batches.


@contextmanager
def serving(data, cfg, device="cpu", endpoint=None, **limits):
    """Run a server in this process, and give its address."""
    from yolo_data.service.server import Server

    served = ServedData(data, cfg, device, limits.get("num_workers"))
    server = Server(served, endpoint or Endpoint(port=0), ServerLimits(**limits))
    try:
        yield server.address
    finally:
        assert server.close()


class ServerProcess:
    def __init__(self, data, *arguments, port=0):
        command = ("serve", "--data", data, "--device", "cpu", "--port", port, *arguments)
        self.process, self._address = python("-m", "yolo_data", *command), None

    @property
    def address(self):
        """Wait until it serves."""
        if not self._address:
            line = self.process.stdout.readline()
            assert line.startswith("Serving"), self.process.stderr.read()
            self._address = line.split()[-1]
        return self._address

    def kill(self):
        self.process.kill()
        self.process.communicate()


def ask(address, action, credentials=None):
    with closing(Connection(address, credentials or Credentials(), 60)) as connection:
        return json.loads(connection.act(action))


def token_of(address):
    """Return the token that the server has made, if it has."""
    return local_token(*host_and_port(address))


def connect(address, shows_token=True):
    """Give a plain Flight client."""
    from pyarrow import flight

    class ShowsToken(flight.ClientMiddleware):
        def sending_headers(self):
            return {"authorization": token.header}

    class OnEachCall(flight.ClientMiddlewareFactory):
        def start_call(self, info):
            return ShowsToken()

    token = token_of(address) if shows_token else None
    options = {"generic_options": [("grpc.enable_http_proxy", 0)]}
    return closing(flight.connect(address, middleware=[OnEachCall()] if token else [], **options))


def ticket(address, size=4, **changes):
    """Return a sound ticket for batches of `size`, but for the changes."""
    order = SampleOptions("train", size, 0, 0, 1)
    with closing(Connection(address, Credentials(), 60)) as connection:
        digest = connection.describe(order).digest
    steps = {"client": "test", "digest": digest, "epoch": 0, "step": 0, "stop": 6, "count": 1}
    return json.dumps({"version": VERSION, **vars(order), **steps, **changes}).encode()


def local_batches(data, cfg, epochs=1, device="cpu", **arguments):
    with Loader(data, cfg, device=device, **arguments) as loader:
        return [batch for _ in range(epochs) for batch in loader]


def assert_same_batches(batches, expected):
    batches = list(batches)
    assert len(batches) == len(expected)
    for step, (batch, other) in enumerate(zip(batches, expected)):
        assert type(batch) is type(other)
        for name, ours, theirs in zip(batch._fields, batch, other):
            assert (ours.dtype, ours.device) == (theirs.dtype, theirs.device), name
            assert ours.equal(theirs), (step, name)


def assert_serves(address, data, cfg, **arguments):
    with RemoteLoader(address, device="cpu", **arguments) as loader:
        assert_same_batches(loader, local_batches(data, cfg))


def eventually(condition):
    """Poll for what another thread or process does. The test's timeout ends a wait in vain."""
    while not condition():
        time.sleep(0.02)


def remote(*arguments, device="cpu", **options):
    return RemoteLoader(*arguments, device=device, **options)
