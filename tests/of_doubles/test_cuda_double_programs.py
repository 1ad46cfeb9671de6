"""Whole programs on the CUDA double: the commands, child processes and pytest itself."""

import json
import os
import subprocess
import sys

import pytest

from tests.helpers import ROOT, write, write_dataset

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("cuda_double")]
SITE = ROOT / "tests/doubles/cuda_double/site"
RACE = """
import torch

def race():
    values = torch.ones(4, device="cuda")
    with torch.cuda.stream(torch.cuda.Stream()):
        values.tolist()
"""
TESTS = f"""{RACE}
import os, threading, pytest

@pytest.mark.gpu
def test_clean():
    assert torch.ones(1, device="cuda:1").is_cuda

@pytest.mark.gpu
def test_faulty():
    race()

def test_unmarked():
    has_double = "cuda_double" in os.environ["PYTHONPATH"]
    assert torch.cuda.is_available() == has_double
    assert torch._C._len_torch_function_stack() == has_double
    assert (threading.getprofile() is not None) == has_double
    assert ("record_stream" in vars(torch.Tensor)) == has_double
"""


def run(*arguments, paths=(SITE, ROOT), **knobs):
    """Return the status, output and errors of a Python that has a double of its own."""
    environment = {name: os.environ[name] for name in os.environ if "CUDA_DOUBLE" not in name}
    environment.update(PYTHONPATH=os.pathsep.join(map(str, paths)), CUDA_DOUBLE=json.dumps(knobs))
    command = [sys.executable, *map(str, arguments)]
    done = subprocess.run(
        command, cwd=ROOT, env=environment, capture_output=True, text=True, timeout=180
    )
    return done.returncode, done.stdout, done.stderr


def test_bench_runs_on_the_second_device(tmp_path):
    data = write_dataset(tmp_path, 8, suffix=".jpg")
    options = ("--data", data, "--device", "cuda:1", "--json", "model.image_size", 64)
    status, output, errors = run("-m", "yolo_data", "bench", *options)
    assert status == 0, errors
    report = json.loads(output)
    assert report["device"] == "cuda:1 (CUDA test double, not a GPU)"
    assert report["peak_gpu_memory_mb"] > 0


def test_run_takes_batches_through_the_model(tmp_path):
    data = write_dataset(tmp_path, 2, suffix=".jpg")
    keys = ("model.image_size", 64, "model.micro_batch_size", 1, "model.precision", "single")
    status, output, errors = run("run.py", "--data", data, *keys)
    assert status == 0 and "cuda:0 (CUDA test double" in output, errors


def test_a_childs_fault_fails_its_parent_however_the_child_ends(tmp_path):
    ending = "print(torch.cuda.get_device_capability(), flush=True); race(); os._exit(0)"
    child = write(tmp_path / "child.py", f"import os\n{RACE}\n{ending}")
    parent = "import subprocess, sys; subprocess.run([sys.executable, sys.argv[1]])"
    status, output, errors = run("-c", parent, child, paths=[SITE], capability=[7, 5])
    assert (status, output) == (1, "(7, 5)\n") and "Race: child.py:8 reads" in errors


@pytest.mark.parametrize("paths", [[ROOT], [SITE, ROOT]], ids=["plain", "on the double"])
def test_a_fault_fails_its_own_test_and_leaves_nothing_behind(tmp_path, paths):
    file = write(tmp_path / "test_example.py", TESTS)
    options = ("-p", "tests.conftest", "-c", "pyproject.toml", "-p", "no:cacheprovider")
    _, output, errors = run("-m", "pytest", *options, file, paths=paths)
    assert "1 failed, 2 passed in" in output and "Race: test_example.py:7" in output, output
    assert "found faults" not in errors
