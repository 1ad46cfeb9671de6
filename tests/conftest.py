import importlib
import multiprocessing
import os
import sys
from pathlib import Path

import pytest
import torch

if not torch.cuda.is_available():
    os.environ["TRITON_INTERPRET"] = "1"  # Triton reads it when it is first imported.

from yolo_data.arguments import has_triton
from yolo_data.engine import assembly
from yolo_data.lanes import HostLane
from yolo_data.render import TritonRenderer, gpu

DOUBLES = str(Path(__file__).parent / "doubles")


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not torch.cuda.is_available():
        pytest.skip("needs a CUDA device")


@pytest.fixture(autouse=True)
def cache(tmp_path_factory, monkeypatch):
    """Give each test its own cache folder, and no ambient rank."""
    folder = tmp_path_factory.mktemp("cache")
    monkeypatch.setenv("YOLO_DATA_CACHE", str(folder))
    monkeypatch.delenv("RANK", raising=False)
    monkeypatch.delenv("WORLD_SIZE", raising=False)
    return folder


@pytest.fixture
def samples():
    """The folder of public sample datasets."""
    if not os.environ.get("YOLO_DATA_SAMPLES"):
        pytest.skip("YOLO_DATA_SAMPLES is not set")
    return Path(os.environ["YOLO_DATA_SAMPLES"]).resolve()


@pytest.fixture(scope="session")
def poptorch_modules():
    """Import the double once, then hide it, so that other tests see no SDK."""
    with pytest.MonkeyPatch.context() as patch:
        patch.syspath_prepend(DOUBLES)
        importlib.import_module("poptorch")
    # Importing these takes seconds, which each asynchronous child would spend again.
    multiprocessing.set_forkserver_preload(["cv2", "numba", "pytest", "torch"])
    names = [name for name in sys.modules if name.partition(".")[0] == "poptorch"]
    return {name: sys.modules.pop(name) for name in names}


@pytest.fixture
def poptorch(poptorch_modules, monkeypatch):
    """The test double of PopTorch, importable here and in child processes during this test."""
    monkeypatch.syspath_prepend(DOUBLES)
    monkeypatch.setenv("PYTHONPATH", DOUBLES, prepend=os.pathsep)
    for name in [name for name in os.environ if name.startswith(("POPTORCH_", "OMPI_COMM_"))]:
        monkeypatch.delenv(name)
    for name, module in poptorch_modules.items():
        monkeypatch.setitem(sys.modules, name, module)
    return poptorch_modules["poptorch"]


@pytest.fixture
def interpret_triton(monkeypatch):
    """Return a function after which a CPU loader draws with the Triton kernel."""
    if not has_triton() or torch.cuda.is_available():
        pytest.skip("Triton's interpreter stands in only where there is Triton 3 and no GPU")

    monkeypatch.setattr(gpu, "PIXELS_PER_PROGRAM", 8192)  # Each program is slow to interpret.

    def with_triton(device, image_format):
        return HostLane(), TritonRenderer(image_format, HostLane())

    return lambda: monkeypatch.setattr(assembly, "_lane_and_renderer", with_triton)


@pytest.fixture(params=["cpu", "interpreter", pytest.param("cuda", marks=pytest.mark.gpu)])
def device(request):
    """Run a test with each renderer."""
    if request.param == "interpreter":
        request.getfixturevalue("interpret_triton")()
        return "cpu"
    return request.param
