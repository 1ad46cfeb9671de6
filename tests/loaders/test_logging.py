"""What a loader says as it starts, and how that is silenced."""

import itertools
import logging
import sys

import pytest

from tests.helpers import config, write_dataset
from tests.service.serving import serving
from yolo_data import Dataset, Loader, open_index
from yolo_data.detect import Evaluator
from yolo_data.ipu import IpuLoader
from yolo_data.service import RemoteLoader

CFG = config(32)


@pytest.fixture
def data(tmp_path, monkeypatch):
    """A dataset whose scan seems long enough for a bar, since each look at the clock adds 1 s."""
    monkeypatch.setattr("tqdm.std.time", itertools.count().__next__)
    return write_dataset(tmp_path, 2)


def test_the_summary_and_the_bar_show_by_default(data, capsys, caplog):
    Loader(data, CFG, device="cpu").close()
    errors = capsys.readouterr().err
    assert "Scanning" in errors and errors.count("yolo_data: 2 images") == 1
    assert [(each.name, each.levelname) for each in caplog.records] == [("yolo_data", "INFO")]


@pytest.mark.parametrize(
    "start",
    [
        lambda data: Loader(data, CFG, device="cpu", verbose=False).close(),
        lambda data: IpuLoader(data, CFG, asynchronous=False, verbose=False).close(),
        lambda data: Dataset(data, CFG, "train", verbose=False),
        lambda data: Evaluator(data, CFG, verbose=False),
        lambda data: open_index(data, verbose=False),
    ],
    ids=["Loader", "IpuLoader", "Dataset", "Evaluator", "open_index"],
)
def test_verbose_false_silences_one_call(data, poptorch, capsys, caplog, start):
    start(data)
    assert tuple(capsys.readouterr()) == ("", "") and not caplog.records
    Loader(data, CFG, device="cpu").close()
    assert "2 images" in capsys.readouterr().err


def test_verbose_false_silences_a_client(tmp_path, capsys):
    pytest.importorskip("pyarrow.flight")
    with serving(write_dataset(tmp_path, 2), CFG) as address:
        capsys.readouterr()
        for verbose in (False, True):
            RemoteLoader(address, device="cpu", verbose=verbose).close()
            assert ("2 images" in capsys.readouterr().err) == verbose


def test_the_loggers_level_silences_everything(data, capsys, caplog):
    with caplog.at_level(logging.WARNING, "yolo_data"):
        Loader(data, CFG, device="cpu").close()
    assert capsys.readouterr().err == ""


def test_a_programs_console_handler_shows_the_summary_once(tmp_path, capsys, monkeypatch):
    monkeypatch.setattr(logging.root, "handlers", [logging.StreamHandler(sys.stderr)])
    Loader(write_dataset(tmp_path / "100%s", 2), CFG, device="cpu").close()
    (line,) = capsys.readouterr().err.splitlines()
    assert line.startswith("2 images") and "100%s" in line


def test_a_handler_on_our_logger_takes_the_place_of_stderr(tmp_path, capsys, monkeypatch):
    logger = logging.getLogger("yolo_data")
    monkeypatch.setattr(logger, "handlers", [*logger.handlers, logging.StreamHandler(sys.stdout)])
    Loader(write_dataset(tmp_path, 2), CFG, device="cpu").close()
    output, errors = capsys.readouterr()
    assert output.startswith("2 images") and not errors
