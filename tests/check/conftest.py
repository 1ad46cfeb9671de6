import pytest

from yolo_data.check import statistics


@pytest.fixture
def short_simulation(monkeypatch):
    monkeypatch.setattr(statistics, "_ENOUGH_SAMPLES", 16)
