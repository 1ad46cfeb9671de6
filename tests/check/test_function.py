"""`check` from Python, ignoring kinds of finding, and boxes that nearly coincide."""

import json
from itertools import combinations
from types import SimpleNamespace

import numpy as np
import pytest

from tests.helpers import ROW, texture, write
from yolo_data import DataError, from_records, open_index
from yolo_data.check import check, coinciding
from yolo_data.cli import main


@pytest.fixture(autouse=True)
def short_simulation(monkeypatch):
    monkeypatch.setattr("yolo_data.check.statistics._ENOUGH_SAMPLES", 16)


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


def iou(box, other):
    near = np.maximum(box[:2] - box[2:] / 2, other[:2] - other[2:] / 2)
    far = np.minimum(box[:2] + box[2:] / 2, other[:2] + other[2:] / 2)
    shared = np.prod((far - near).clip(0))
    return shared / (np.prod(box[2:]) + np.prod(other[2:]) - shared)


class Boxes(SimpleNamespace):
    def __len__(self):
        return len(self.box_offsets) - 1


@pytest.mark.parametrize("seed", range(10))
def test_every_box_with_a_twin_is_found_and_no_other(seed, monkeypatch):
    monkeypatch.setattr(coinciding, "_IMAGES_PER_CHUNK", 2)
    rng, offsets = np.random.default_rng(seed), np.array([0, 40, 40, 41, 70, 120])
    boxes = rng.uniform(0.1, 0.6, (3, 4))[rng.integers(3, size=120)]
    boxes += rng.normal(0, 0.025, (120, 4)) * np.tile(boxes[:, 2:], 2)
    rows = np.column_stack([rng.integers(2, size=120), boxes])
    expected = {
        (first, second)
        for start, stop in zip(offsets, offsets[1:])
        for first, second in combinations(range(start, stop), 2)
        if rows[first, 0] == rows[second, 0] and iou(boxes[first], boxes[second]) >= 0.9
    }
    pairs = coinciding.coinciding_rows(Boxes(box_rows=rows, box_offsets=offsets, names="ab"))
    assert expected and set(map(tuple, pairs.tolist())) <= expected
    assert set(pairs.ravel()) == set(np.ravel(list(expected)))


def test_crossed_objects_are_two_though_their_boxes_coincide():
    rod = np.array([[10, 14], [14, 10], [50, 46], [46, 50]])
    for other, count in ((rod * [-1, 1] + [60.3, 0], 0), (rod + 0.3, 1)):
        boxes = [[*points.min(axis=0), *points.max(axis=0)] for points in (rod, other)]
        record = {"boxes": boxes, "classes": [0, 0], "polygons": [rod, other]}
        index = from_records([{"image": texture(64, 64), **record}], ["ship"])
        assert len(coinciding.coinciding_boxes(index)) == count
