"""Fixtures for the tests of the pixel caches."""

import os
from contextlib import ExitStack

import pytest

from yolo_data import Loader
from yolo_data.pixels import ram_cache
from yolo_data.pixels.decoder import HostDecoder


@pytest.fixture(autouse=True)
def prefix(monkeypatch):
    """Keep the caches of tests that run beside these out of their sums."""
    monkeypatch.setattr(ram_cache, "PREFIX", f"yolo_data-test-{os.urandom(8).hex()}-")
    return ram_cache.PREFIX


@pytest.fixture
def open_loader():
    """A function that opens a Loader, by default on the CPU. It is closed after the test."""
    with ExitStack() as stack:
        yield lambda *given, **named: stack.enter_context(
            Loader(*given, **{"device": "cpu", **named})
        )


@pytest.fixture
def decoded(monkeypatch):
    """The ids of the images that have been decoded."""
    ids, decode = [], HostDecoder.decode

    def counted(self, image_id, data, out):
        ids.append(image_id)
        decode(self, image_id, data, out)

    monkeypatch.setattr(HostDecoder, "decode", counted)
    return ids
