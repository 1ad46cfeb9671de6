"""What the tests of the `ram` and `auto` caches share."""

import os
from contextlib import ExitStack

import pytest

from yolo_data import Loader
from yolo_data.pixels import ram_cache
from yolo_data.pixels.segments import found_segments


@pytest.fixture(autouse=True)
def prefix(monkeypatch):
    """Keep the caches of tests that run beside these out of their sums."""
    monkeypatch.setattr(ram_cache, "PREFIX", f"yolo_data-test-{os.urandom(8).hex()}-")
    return ram_cache.PREFIX


@pytest.fixture
def new():
    with ExitStack() as stack:
        yield lambda *given, **named: stack.enter_context(
            Loader(*given, **{"device": "cpu", **named})
        )


def cache_count():
    with found_segments(ram_cache.PREFIX) as segments:
        return len(segments)
