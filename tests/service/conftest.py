import time

import pytest

from tests.helpers import write_dataset
from yolo_data.service import clients, connection


class Clock:
    """Stands in for the module `time`. It stands still until a test moves it on."""

    def __init__(self):
        self.now = time.monotonic()

    def monotonic(self):
        return self.now


@pytest.fixture
def clock(monkeypatch):
    """The time by which streams and calls expire, and by which a failure counts as lasting."""
    clock = Clock()
    for module in (clients, connection):
        monkeypatch.setattr(module, "time", clock)
    return clock


@pytest.fixture(autouse=True)
def no_ambient_token(monkeypatch):
    monkeypatch.delenv("YOLO_DATA_TOKEN", raising=False)


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    return write_dataset(tmp_path_factory.mktemp("data"), 23)
