"""An export, read back, gives the same boxes."""

from pathlib import Path

import numpy as np
import pytest

from tests.helpers import ROW, texture, write, write_pair
from tests.reading import writers as formats
from tests.reading.writers import SPLITS, assert_holds
from yolo_data import DataError, DataWarning, mix, open_index
from yolo_data.cli import main
from yolo_data.export import export

each_format = pytest.mark.parametrize("format", ["yolo", "coco"])


def by_content(index):
    images = ((Path(index.path(i)).read_bytes(), index.boxes(i)) for i in range(len(index)))
    return sorted(images, key=lambda image: image[0])


def assert_same_boxes(index, other):
    assert index.names == other.names and len(index) == len(other)
    for (content, boxes), (other_content, other_boxes) in zip(by_content(index), by_content(other)):
        assert content == other_content
        np.testing.assert_allclose(boxes, other_boxes, atol=1e-5)


@each_format
@pytest.mark.filterwarnings("ignore:YOLO's format cannot hold the difficult flag")
@pytest.mark.parametrize("writer", formats.ONE_OF_EACH)
def test_every_format_is_exported_with_its_splits(tmp_path, writer, format):
    writer(tmp_path / "data")
    arguments = [tmp_path / "data", "--out", tmp_path / "new/out", "--format", format]
    assert main(["export", *map(str, arguments)]) == 0
    for split, items in SPLITS.items():
        index = open_index(tmp_path / "new/out", split)
        assert_holds(index, items)
        assert not index.notes and Path(index.path(0)).is_symlink()
    assert [path.name for path in (tmp_path / "new").iterdir()] == ["out"]


@each_format
@pytest.mark.filterwarnings("ignore:YOLO's format cannot hold the crowds")
@pytest.mark.parametrize(
    "folder", ["coco128", "bccd", "coco-instances", "exports/dota8", "exports/cvat"]
)
def test_public_samples_come_back(samples, tmp_path, folder, format):
    index = open_index(samples / folder)
    out = export(index, tmp_path / "out", format, boxes_only=True)
    assert_same_boxes(open_index(out), index)


@each_format
def test_awkward_names_and_boxes_come_back_as_copies(tmp_path, format):
    crossed = "1 .1 .1 .3 .4 .1 .4\n1 .3 .1 .1 .4 .1 .1\n0 .95 .5 .3 .3\n0 junk\n"
    for number, name in enumerate(["x/a.jpg", "y/a.jpg", "y/A.png", "y/a_2.jpg", "y/classes.jpg"]):
        write(tmp_path / "data/images" / name, texture(40, 30, number))
        write((tmp_path / "data/labels" / name).with_suffix(".txt"), crossed)
    (tmp_path / "data/labels/y/classes.txt").unlink()
    write(tmp_path / "data/data.yaml", "names: ['no', '007: #é']")
    index = open_index(tmp_path / "data")
    exported = open_index(export(index, tmp_path / "out", format, copy=True, boxes_only=True))
    assert_same_boxes(exported, index)
    assert not exported.notes and not Path(exported.path(0)).is_symlink()


def test_pycocotools_reads_it(tmp_path):
    formats.voc(tmp_path / "data")
    out = export({"val": open_index(tmp_path / "data")}, tmp_path / "out", "coco")
    coco = pytest.importorskip("pycocotools.coco").COCO(out / "annotations/instances_val.json")
    (_, x0, y0, x1, y1), first = SPLITS["train"][0].boxes[0], coco.imgToAnns[1][0]
    assert first["bbox"] == pytest.approx([x0, y0, x1 - x0, y1 - y0], abs=1e-3)
    assert coco.cats[first["category_id"]]["name"] == formats.NAMES[0]


def test_splits_are_joined_by_name_and_weights_are_warned_of(tmp_path):
    formats.ultralytics(tmp_path / "data")
    train, val = (open_index(tmp_path / "data", split) for split in SPLITS)
    splits = {"train": mix([train], [2]), "val": val.select(formats.NAMES[::-1])}
    with pytest.warns(DataWarning, match="weights"):
        assert_holds(open_index(export(splits, tmp_path / "out"), "val"), SPLITS["val"])


def test_it_never_overwrites_or_writes_into_a_dataset_and_a_failure_leaves_nothing(tmp_path):
    write_pair(tmp_path / "data/a.jpg", tmp_path / "data/a.txt", ROW)
    index, taken = open_index(tmp_path / "data"), write(tmp_path / "taken/.keep", "mine")
    before = sorted(tmp_path.rglob("*"))
    for out, message in (
        (taken, "not an empty folder"),
        (taken.parent, "not an empty folder"),
        ("data/out", "inside"),
    ):
        with pytest.raises(DataError, match=message):
            export(index, tmp_path / out)
    (tmp_path / "data/a.jpg").rename(tmp_path / "data/b.jpg")
    with pytest.raises(DataError, match=r"a\.jpg"):
        export(index, tmp_path / "out")
    assert len(list(tmp_path.rglob("*"))) == len(before) and taken.read_text() == "mine"
