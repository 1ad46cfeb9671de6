"""The runner behind `make gpu`. `.ci/run` rehearses its real steps on the CUDA double."""

import importlib
from types import SimpleNamespace

import psutil
import pytest

from tests.helpers import ROOT
from tests.service.serving import eventually

HANGS_WITH_A_CHILD = """
import subprocess, sys, time
child = subprocess.Popen([sys.executable, "-c", "import time; time.sleep(600)"])
print("started", child.pid)
time.sleep(600)
"""


@pytest.fixture
def gpu_report(monkeypatch):
    monkeypatch.syspath_prepend(ROOT / "benchmarks")
    return importlib.import_module("gpu_report")


def test_the_tests_come_first(gpu_report):
    assert "pytest" in gpu_report.steps_for("data", "cuda:0", is_brief=False)[0].arguments


def test_a_step_gets_the_time_that_earlier_ones_left_and_no_more(gpu_report, tmp_path, monkeypatch):
    now, allowed = [0], []

    def run_for_25_seconds(step, seconds):
        allowed.append(seconds)
        now[0] += min(25, seconds)
        return gpu_report.Outcome(step, "passed", 25, "")

    monkeypatch.setattr(gpu_report, "time", SimpleNamespace(monotonic=lambda: now[0]))
    monkeypatch.setattr(gpu_report, "run", run_for_25_seconds)
    steps = [gpu_report.Step("A step", seconds, []) for seconds in (40, 5, 10)]
    gpu_report.run_all(steps, "A machine.", tmp_path / "report.md")
    assert allowed == [40, 20, 10] and now == [55]


def test_it_goes_on_past_a_step_that_fails_or_hangs(gpu_report, tmp_path):
    steps = [
        gpu_report.Step("Hangs", 3, ["-c", HANGS_WITH_A_CHILD]),
        gpu_report.Step("Fails", 60, ["-c", "1 / 0"]),
        gpu_report.Step("Works", 60, ["-c", "print(6 * 7, 'images/s')"]),
    ]
    assert not gpu_report.run_all(steps, "A machine.", tmp_path / "report.md")
    report = (tmp_path / "report.md").read_text()
    for words in ("Hangs: ran out of time", "Fails: failed", "ZeroDivisionError", "42 images/s"):
        assert words in report
    child = int(report.split("\nstarted ")[1].split()[0])
    eventually(lambda: not is_alive(child))
    assert gpu_report.run_all(steps[2:], "A machine.", tmp_path / "report.md")


def is_alive(process_id):
    try:
        return psutil.Process(process_id).status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False
