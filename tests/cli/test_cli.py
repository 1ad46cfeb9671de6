"""The commands, as a user runs them."""

import json

import numpy as np
import pytest
from PIL import Image

from tests.helpers import ROOT, config, finish, one_epoch, python, write, write_dataset
from yolo_data import DataError, open_index
from yolo_data.batch.drawing import draw_sheet
from yolo_data.cli import bench, main, run
from yolo_data.storage.cache_folder import written_once
from yolo_data.synthetic import synthetic_dataset

PIPELINE_ONLY = ["model.strides", "[]"]  # The model refuses this at once, and `run` goes on.


@pytest.fixture(autouse=True)
def working_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(run, "_DATASET_ROOTS", (".",))
    monkeypatch.setattr(run, "_SYNTHETIC_IMAGES", 6)
    monkeypatch.setattr(bench, "_SYNTHETIC_IMAGES", 6)


@pytest.mark.slow
def test_run_py_reports_speed_and_draws_a_batch(tmp_path):
    data = write_dataset(tmp_path / "data", 5)
    arguments = ["--config", "configs/inference-yolov4p5.yaml", "--data", data]
    arguments += ["model.image_size", 64]
    status, output, errors = finish(python(ROOT / "run.py", *arguments))
    assert status == 0, errors
    assert "images/s (5 images" in output and "Device: c" in output and "synthetic" not in output
    assert Image.open("plots/batch.png").size == (64, 64)
    assert "samples/sec" in output and not list(ROOT.glob("configs/override-*"))


def test_run_uses_the_configured_dataset_and_else_says_that_it_uses_synthetic_data(
    tmp_path, capsys
):
    assert main(["run", "model.image_size", "64", "--batch-size", "4", "model.mode", "train"]) == 0
    assert "Using synthetic data" in capsys.readouterr().out
    assert main(["run", *PIPELINE_ONLY, "dataset.name", "orchard"]) == 1
    assert "dataset.name is 'orchard'" in capsys.readouterr().err
    write_dataset(tmp_path / "coco", 3)
    assert main(["run", *PIPELINE_ONLY]) == 0
    assert "(3 images" in capsys.readouterr().out


def test_cocos_names_are_drawn_only_on_the_dataset_that_the_config_names(tmp_path, monkeypatch):
    drawn = []
    monkeypatch.setattr(
        run.measuring,
        "draw_sheet",
        lambda _, names: drawn.append(names[0]) or Image.new("L", (1, 1)),
    )
    for name in ("coco", "pets"):
        assert main(["run", "--data", str(write_dataset(tmp_path / name, 1)), *PIPELINE_ONLY]) == 0
    assert drawn == ["person", "0"]


def test_run_writes_nothing_into_the_dataset_that_it_is_run_from(tmp_path, cache):
    before = sorted(write_dataset(tmp_path, 2).rglob("*"))
    assert main(["run", "--data", ".", *PIPELINE_ONLY]) == 0
    assert sorted(tmp_path.rglob("*")) == before and (cache / "plots/batch.png").is_file()


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["--data", "nowhere"], "nowhere does not exist"),
        (["--data", "."], "No images were found"),
        (["--config", "nothing.yaml"], "nothing.yaml does not exist"),
        (["model.imag_size", "3"], "Did you mean 'model.image_size'"),
        (["dataset.train.scale", "-1"], "scale must be at least 0"),
        (["model.mode", "eval"], "mode must be"),
        (["--batch", "3"], "Unknown option --batch"),
        (["my/data"], "my/data does not exist"),
        (["model.image_size"], "KEY VALUE pairs"),
    ],
)
@pytest.mark.parametrize("command", ["run", "bench"])
def test_bad_input_gives_one_line(command, arguments, message, capsys):
    assert main([command, *arguments]) == 1
    (line,) = capsys.readouterr().err.splitlines()
    assert line.startswith("error: ") and message in line


def test_bench_reports_as_text_and_as_json(capsys):
    assert main(["bench", "--epochs", "1"]) == 0
    assert "images/s (16 synthetic images" in capsys.readouterr().out
    assert main(["bench", "--json", "--mode", "test", "--epochs", "2"]) == 0
    report = json.loads(capsys.readouterr().out)
    assert report["images"] == 12 and report["synthetic"]
    assert report["images_per_second"] == pytest.approx(12 / report["seconds"])
    assert report["first_batch_seconds"] > report["startup_seconds"] > 0
    assert report["peak_memory_mb"] > report["peak_memory_beyond_imports_mb"] >= 0
    assert set(report["stage_shares"]) == {"plan", "read", "decode", "render"}
    assert report["stage_shares"][report["limiting_stage"]] == max(report["stage_shares"].values())


def test_bench_reports_the_width_and_height_of_its_batches(capsys):
    arguments = ["bench", "--epochs", "1", "model.image_size", "64", "model.image_height", "32"]
    assert main(arguments) == 0
    assert "at 64x32 px" in capsys.readouterr().out
    assert main([*arguments, "--json"]) == 0
    report = json.loads(capsys.readouterr().out)
    assert [report[f"image_{key}"] for key in ("size", "width", "height")] == [64, 64, 32]


def test_synthetic_data_is_written_whole_and_once_and_again_when_damaged(tmp_path, monkeypatch):
    def overtaken(folder):
        write(folder / "who", "slow")
        written_once("a.v1", lambda other: write(other / "who", "fast"), "who")

    folder = written_once("a.v1", overtaken, "who")
    assert (written_once("a.v1", pytest.fail, "who") / "who").read_text() == "fast"
    (folder / "who").rename(folder / "stray")
    written_once("a.v1", lambda new: write(new / "who", "again"), "who")
    assert [path.name for path in folder.parent.rglob("*")] == ["a.v1", "who"]
    monkeypatch.setenv("YOLO_DATA_CACHE", str(write(tmp_path / "file", "")))
    with pytest.raises(DataError, match="Cannot write in"):
        written_once("a.v1", pytest.fail)


def test_synthetic_boxes_are_tight_round_their_shapes():
    index = open_index(synthetic_dataset(8))
    assert len(index) == 8 and len({*map(tuple, index.image_wh)}) > 4
    assert [note.kind.name for note in index.notes] == ["SHARED_IMAGES"]  # It serves both modes.
    for number in range(8):
        image = np.array(Image.open(index.path(number))).astype(int)
        is_vivid = np.ptp(image, axis=2) > 150
        for _, cx, cy, w, h in index.boxes(number) * [1, *image.shape[1::-1] * 2]:
            left, top = round(cx - w / 2), round(cy - h / 2)
            ys, xs = np.nonzero(is_vivid[top : top + round(h), left : left + round(w)])
            assert np.ptp(xs) > 0.7 * w and np.ptp(ys) > 0.7 * h


@pytest.mark.parametrize("keys", [{}, {"model.uint_io": False, "model.input_channels": 1}])
def test_a_sheet_shows_the_pixels_with_each_box_on_them(tmp_path, keys):
    write(write_dataset(tmp_path, 1, sides=(200, 201)) / "labels/0000.txt", "0 .5 .5 .5 .25")
    batch = one_epoch(tmp_path, config(200, keys), mode="test")
    sheet = np.array(draw_sheet([batch], ["<b>\n%s"]))
    image = batch.images[0].permute(1, 2, 0).numpy() * (255 if keys else 1)
    ys, xs = np.nonzero((sheet != image.round()).any(axis=2)[80:])
    assert (xs.min(), xs.max() + 1, ys.max() + 81) == (50, 150, 125)


@pytest.mark.parametrize("task", ["detect", "segment", "pose"])
def test_generate_writes_a_clean_dataset_and_overwrites_nothing(task, capsys):
    assert main(["generate", "shapes", "--images", "10", "--task", task]) == 0
    splits = [open_index("shapes", split, {"dataset.task": task}) for split in ("train", "val")]
    assert [(len(index), index.notes) for index in splits] == [(8, ()), (2, ())]
    assert main(["generate", "shapes"]) == main(["generate", "new", "model.image_size", "9"]) == 1
    errors = capsys.readouterr().err
    assert "already exists" in errors and "does not take" in errors
