"""`check` from Python, and ignoring kinds of finding."""

import json

import pytest

from tests.helpers import ROW, texture, write
from yolo_data import DataError, open_index
from yolo_data.check import check
from yolo_data.cli import main

pytestmark = pytest.mark.usefixtures("short_simulation")


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    """Val has a near copy and a relative of images in train, which has a bad and a doubled box."""
    folder = tmp_path_factory.mktemp("data")
    files = {
        "train/a": (texture(64, 48, 1), ROW + "0 0.502 0.5 0.25 0.5\n"),
        "train/b": (texture(64, 48, 2), ROW + "0 0.5 0.5\n"),
        "train/road_frame1": (texture(64, 48, 3), ROW),
        "val/c": (texture(64, 48, 1)[:, ::-1], ROW),
        "val/d": (texture(64, 48, 4), ROW),
        "val/road_frame2": (texture(64, 48, 5), ROW),
    }
    for name, (pixels, rows) in files.items():
        write(folder / f"images/{name}.png", pixels)
        write(folder / f"labels/{name}.txt", rows)
    return folder


def kinds(report, level):
    return {each["kind"] for each in report.as_json()["findings"] if each["level"] == level}


def test_paths_and_indexes_get_the_report_of_the_command(data, capsys):
    assert main(["check", str(data), "--json"]) == 1
    printed = json.loads(capsys.readouterr().out)
    for splits in (data, {name: open_index(data, name) for name in ("val", "train")}):
        report = check(splits)
        assert report.as_json() == printed and not report and not report.ok
        assert kinds(report, "error") == {"value_count", "near_copies", "relatives"}
        assert "Failed" in str(report) and "nearly coincide" in report.as_html()


def test_a_choice_of_images_is_checked_with_the_config(data):
    train, val = open_index(data).select(images=["a"]), open_index(data, "val")
    assert check({"train": train, "val": val.select({"0": "other"}, images=["d"])}).ok
    assert kinds(check(train, strict=True), "error") == {"coinciding_boxes"}
    report = check(train, {"dataset.tile_size": 32}).as_json()
    assert report["splits"]["train"]["images"] == len(train.tiles(32))


def test_only_the_ignored_kinds_pass(data, capsys):
    report = check(data, ignore=["near-copies", "value_count"])
    assert kinds(report, "error") == {"relatives"} and len(report.ignored) == 1
    assert "--ignore relatives" in str(report)
    words = ["check", str(data), "--ignore", "near_copies,relatives", "--ignore", "value_count"]
    assert main(words) == 0 and "ignored: " in capsys.readouterr().out
    assert main([*words, "--strict"]) == 1
    assert main([*words, "--strict", "--ignore", "coinciding_boxes"]) == 0


def test_bad_arguments_are_refused(data):
    with pytest.raises(DataError, match="Did you mean near_copies"):
        check(data, ignore="near_copy")
    for splits in ({}, {"valid": open_index(data)}, {"train": data}):
        with pytest.raises(DataError, match="splits must be"):
            check(splits)
