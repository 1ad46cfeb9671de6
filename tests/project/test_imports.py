"""Each way in loads only the libraries that it needs, since torch and Numba take seconds."""

import pickle

import pytest

import yolo_data
from tests.helpers import ROOT, finish, python, write_dataset
from yolo_data import plan
from yolo_data.multimodal.pipelines import PIPELINES
from yolo_data.support.defaults import EXPORT_FORMATS, PIPELINE_NAMES

FOR_URLS = {"fsspec", "requests", "urllib3"}
FOR_BATCHES = {"llvmlite", "numba", "torch"}
OPTIONAL = {"pyarrow", "pycocotools", "torchvision", "transformers"}
COMMANDS = ["run", "bench", "check", "preview", "export", "cache", "serve", "doctor", "generate"]


def modules_after(code):
    status, output, errors = finish(python("-c", f"{code}\nimport sys; print(*sys.modules)"))
    assert status == 0, errors
    return set(output.splitlines()[-1].split())


def test_help_and_a_mistyped_flag_load_no_library():
    loaded = modules_after(f"""
import contextlib, runpy, sys
from yolo_data.cli import main
for command in {COMMANDS}:
    with contextlib.suppress(SystemExit):
        main([command, "--help"])
assert main(["check", "--depe"]) == 1
sys.argv = ["run.py", "--help"]
with contextlib.suppress(SystemExit):
    runpy.run_path({str(ROOT / "run.py")!r}, run_name="__main__")
""")
    assert not loaded & {"PIL", "cv2", "numpy", "yaml", *FOR_BATCHES, *FOR_URLS, *OPTIONAL}


def test_a_check_loads_no_torch(tmp_path):
    data, page = write_dataset(tmp_path / "data", 4, suffix=".jpg"), tmp_path / "page.html"
    arguments = ["check", str(data), "--deep", "--html", str(page)]
    loaded = modules_after(f"from yolo_data.cli import main\nassert main({arguments}) == 0")
    assert not loaded & {"torch", *FOR_URLS, *OPTIONAL}


def test_building_a_cache_loads_no_torch(tmp_path):
    arguments = ["cache", "build", str(write_dataset(tmp_path, 4, suffix=".jpg"))]
    loaded = modules_after(f"from yolo_data.cli import main\nassert main({arguments}) == 0")
    assert not loaded & {"jinja2", *FOR_BATCHES, *FOR_URLS, *OPTIONAL}


def test_work_that_moves_no_box_loads_neither_torch_nor_numba(tmp_path):
    data = str(write_dataset(tmp_path / "data", 4, sides=(700, 1500), suffix=".jpg"))
    loaded = modules_after(f"""
from yolo_data import load_config, open_index
from yolo_data.cli import main
data, out = {data!r}, {str(tmp_path)!r}
assert len(open_index(data, cfg=load_config())) == 4
for format in {EXPORT_FORMATS}:
    assert main(["export", data, "--format", format, "--out", out + "/" + format]) == 0
    assert len(open_index(out + "/" + format)) == 4
assert main(["generate", out + "/generated", "--images", "5"]) == 0
assert main(["cache", "list"]) == main(["cache", "clear", data]) == 0
""")
    assert not loaded & {*FOR_BATCHES, *FOR_URLS, *OPTIONAL}


def test_asking_for_the_loader_imports_all_that_it_needs_and_no_more():
    loaded = modules_after("from yolo_data import Loader")
    assert loaded >= {*FOR_BATCHES, "yolo_data.plan.labels", "yolo_data.pixels.pool"}
    assert not loaded & {*FOR_URLS, *OPTIONAL}


@pytest.mark.parametrize("package", [yolo_data, plan])
def test_names_that_load_on_demand_are_like_any_others(package):
    assert set(package.__all__) <= set(dir(package))
    for name in package.__all__:
        value = getattr(package, name)
        assert value.__name__ == name and pickle.loads(pickle.dumps(value)) is value
    with pytest.raises(AttributeError, match="has no attribute 'Missing'"):
        _ = package.Missing


def test_the_choices_that_help_shows_are_those_that_exist():
    assert tuple(PIPELINES) == PIPELINE_NAMES
