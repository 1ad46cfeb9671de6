"""What `setup.py` declares is what the package needs."""

import re
import runpy

import pytest

from tests.helpers import ROOT

SOURCES = {path: path.read_text("utf-8") for path in (ROOT / "yolo_data").rglob("*.py")}
MODULES = {"Jinja2": "jinja2", "opencv-python-headless": "cv2", "Pillow": "PIL", "PyYAML": "yaml"}


@pytest.fixture
def declared(monkeypatch):
    found = {}
    monkeypatch.chdir(ROOT)
    monkeypatch.setattr(pytest.importorskip("setuptools"), "setup", found.update)
    runpy.run_path("setup.py")
    return found


def test_every_dependency_is_imported(declared):
    imported = set(re.findall(r"^ *(?:from|import) (\w+)", "".join(SOURCES.values()), re.M))
    names = [re.match(r"[\w-]+", line)[0] for line in declared["install_requires"]]
    assert [name for name in names if MODULES.get(name, name) not in imported] == []


def test_every_extra_that_an_error_names_exists_and_is_documented(declared):
    named = set(re.findall(r'import_extra\("[\w.]+", "(\w+)"', "".join(SOURCES.values())))
    extras = declared["extras_require"].keys() - {"dev", "docs"}
    assert named and named <= extras
    assert extras <= set(re.findall(r"`([\w-]+)`", (ROOT / "docs/install.md").read_text("utf-8")))


def test_the_wheel_holds_every_folder_of_the_package(declared):
    folders = {".".join(path.parent.relative_to(ROOT).parts) for path in SOURCES}
    assert folders == set(declared["packages"]) - {"yolo_data.configs"}


def test_ci_installs_every_package_at_its_one_lower_bound(declared):
    pins = runpy.run_path(".ci/oldest.py")["pins"]()
    script = (ROOT / ".ci/run").read_text("utf-8").partition("pins=")[2]
    words = set(re.findall(r"[\w-]+", script))
    installed = list(declared["install_requires"])
    for extra in re.search(r"'\.\[(.*)\]'", script)[1].split(","):
        installed += declared["extras_require"][extra]
    words |= {re.match(r"[\w-]+", line)[0] for line in installed}
    names = [pin.partition("==")[0] for pin in pins]
    assert len(names) == len(set(names)) > 20
    # The two builds of nvImageCodec are one release.
    assert set(names) - words == {"nvidia-nvimgcodec-cu12"}
