import dataclasses
import importlib.util
import multiprocessing
import os
import random
import secrets
import shutil
import sys
from pathlib import Path

import numpy as np
import pytest
import torch

os.environ["NO_ALBUMENTATIONS_UPDATE"] = "1"
if not torch.cuda.is_available():
    os.environ["TRITON_INTERPRET"] = "1"  # Triton reads it when it is first imported.

from tests.doubles.cuda_double import CudaDouble, is_installed, is_supported
from tests.helpers import ROOT, one_epoch, write
from yolo_data.devices.choice import has_triton
from yolo_data.engine import assembly, prefetcher
from yolo_data.engine.assembly import RendererChoice
from yolo_data.render import TritonRenderer, gpu

DOUBLES = str(Path(__file__).parent / "doubles")
HAS_REAL_GPU = torch.cuda.is_available() and not is_installed()
RAY_TOKEN = secrets.token_hex()


def pytest_configure():
    if has_triton() and not HAS_REAL_GPU:
        from triton.runtime.interpreter import interpreter_builder as builder

        # The interpreter spends a quarter of its time on checks that it heeds only when debugging.
        if hasattr(builder.options, "sanitize_overflow"):
            builder.options = dataclasses.replace(builder.options, sanitize_overflow=False)


def pytest_collection_modifyitems(items):
    for item in items:
        if item.get_closest_marker("real_gpu") or "cuda_double" in item.fixturenames:
            item.add_marker("gpu")
        # Without a GPU, these run on the double or in Triton's interpreter.
        is_interpreted = "interpret_triton" in item.fixturenames or "interpreter" in item.name
        if is_interpreted or item.get_closest_marker("gpu"):
            item.add_marker("slow")


def pytest_runtest_setup(item):
    if item.get_closest_marker("real_gpu") and not HAS_REAL_GPU:
        pytest.skip("needs a real CUDA device")
    if item.get_closest_marker("gpu") and not (HAS_REAL_GPU or is_supported()):
        pytest.skip("needs a CUDA device, or Triton 3 for the double")


@pytest.hookimpl(wrapper=True)
def pytest_runtest_call(item):
    """Make a fault fail the test itself, and not only its teardown."""
    result = yield
    if double := getattr(item, "funcargs", {}).get("double_if_needed"):
        double.finish()
        fail_on_faults(double)
    return result


def fail_on_faults(double):
    if faults := double.take_faults():
        pytest.fail("\n".join(["The CUDA double found faults:", *faults]), pytrace=False)


@pytest.fixture(autouse=True)
def double_if_needed(request, monkeypatch):
    """Give a `gpu` test the CUDA double, unless there is a real GPU."""
    if HAS_REAL_GPU or not request.node.get_closest_marker("gpu"):
        yield None
        return
    with CudaDouble.from_environment() as double:
        yield double
        monkeypatch.undo()  # Later, it could put back a part of the double that a test replaced.
    fail_on_faults(double)


@pytest.fixture
def cuda_double(double_if_needed):
    """The double, for its knobs and records. Asking for it marks a test as `gpu`."""
    return double_if_needed or pytest.skip("needs the CUDA double, and this GPU is real")


@pytest.fixture(autouse=True)
def cache(tmp_path_factory, monkeypatch):
    """Give each test its own cache folder, and no ambient rank."""
    folder = tmp_path_factory.mktemp("cache")
    monkeypatch.setenv("YOLO_DATA_CACHE", str(folder))
    monkeypatch.delenv("RANK", raising=False)
    monkeypatch.delenv("WORLD_SIZE", raising=False)
    return folder


@pytest.fixture(scope="session", autouse=True)
def state_folder(tmp_path_factory):
    """Keep the tokens that servers make out of the user's home."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("XDG_STATE_HOME", str(tmp_path_factory.mktemp("state")))
        yield


@pytest.fixture(autouse=True)
def seeded():
    """A test that draws from a global generator must not pass or fail by chance."""
    torch.default_generator.manual_seed(0), np.random.seed(0), random.seed(0)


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
    # A thread that a closed loader gave up on would go on to launch kernels in the next test.
    monkeypatch.setattr(prefetcher, "_STOP_SECONDS", 300)
    skip_repeated_patching(monkeypatch)

    def with_triton(backend, spec, recipe):
        return RendererChoice(TritonRenderer(spec, backend))

    def for_one_epoch(stages, position, thread_count, stop):
        """A usual prefetcher would interpret many epochs of a small dataset in advance."""
        return prefetcher.Prefetcher(stages, position, thread_count, stages.share.steps)

    def start_interpreting():
        monkeypatch.setattr(assembly, "choose_renderer", with_triton)
        monkeypatch.setattr("yolo_data.loader.Prefetcher", for_one_epoch)

    return start_interpreting


def skip_repeated_patching(monkeypatch):
    """The interpreter patches `triton.language` at a launch, and again in every nested call.

    That takes most of its time. Our functions need no more than what the launch has patched.
    """
    from triton.runtime.interpreter import InterpretedFunction

    patch_and_call = InterpretedFunction.__call__

    def call(function, *arguments, **keywords):
        if function.fn.__module__.startswith("yolo_data.") and hasattr(function, "rewrite"):
            return function.rewrite()(*arguments, **keywords)
        return patch_and_call(function, *arguments, **keywords)

    monkeypatch.setattr(InterpretedFunction, "__call__", call)


@pytest.fixture(params=["cpu", "interpreter", pytest.param("cuda", marks=pytest.mark.gpu)])
def device(request):
    """Run a test with each renderer."""
    if request.param == "interpreter":
        request.getfixturevalue("interpret_triton")()
        return "cpu"
    return request.param


@pytest.fixture
def offline_ultralytics(tmp_path, monkeypatch):
    """For processes that the test starts. Imported here, it would patch Pillow and OpenCV."""
    if not importlib.util.find_spec("ultralytics"):
        pytest.skip("Ultralytics is not installed")
    (tmp_path / "Ultralytics").mkdir()
    fonts = Path(importlib.util.find_spec("matplotlib").origin).parent / "mpl-data/fonts/ttf"
    # It fetches that font, even when offline.
    shutil.copy(fonts / "DejaVuSans.ttf", tmp_path / "Ultralytics/Arial.ttf")
    monkeypatch.setenv("YOLO_CONFIG_DIR", str(tmp_path))
    monkeypatch.setenv("YOLO_OFFLINE", "true")
    monkeypatch.setenv("YOLO_AUTOINSTALL", "false")


@pytest.fixture(params=["interpreter", pytest.param("cuda", marks=pytest.mark.gpu)])
def assert_renderers_agree(request):
    """Return a function that compares the CPU's epoch with the Triton kernel's."""

    def check(data, cfg):
        on_cpu = one_epoch(data, cfg)
        if request.param == "interpreter":
            request.getfixturevalue("interpret_triton")()
        by_kernel = one_epoch(data, cfg, "cuda" if request.param == "cuda" else "cpu")
        assert all(map(torch.equal, on_cpu[1:], by_kernel[1:]))
        assert ((on_cpu.images.int() - by_kernel.images.int()).abs() > 1).float().mean() < 0.001

    return check


@pytest.fixture
def ray(tmp_path, monkeypatch):
    """A cluster of this machine alone, which reaches for nothing beyond loopback."""
    monkeypatch.setenv("RAY_USAGE_STATS_ENABLED", "0")
    monkeypatch.setenv("RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER", "0")  # Its address is then loopback.
    # Without this file, Ray asks clouds' metadata services where it is, even with statistics off.
    write(tmp_path / "ray_bootstrap_config.yaml", "max_workers: 0\n")
    monkeypatch.setenv("HOME", str(tmp_path))
    # Otherwise Ray makes one token per process and saves it in a home that the next test lacks.
    monkeypatch.setenv("RAY_AUTH_TOKEN", RAY_TOKEN)
    monkeypatch.setenv("PYTHONPATH", str(ROOT), prepend=os.pathsep)
    ray = pytest.importorskip("ray")
    # That variable is read on import, which another library may already have done.
    monkeypatch.setattr(ray._private.ray_constants, "ENABLE_RAY_CLUSTER", False)
    yield ray
    ray.shutdown()
