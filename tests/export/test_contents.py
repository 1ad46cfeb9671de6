"""An export holds all that its source has, and whatever it writes is read back."""

import fcntl
import json
import os
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch

from tests.helpers import ROW, texture, write, write_pair
from tests.reading.one_image import (
    SQUARE,
    TRIANGLE,
    cvat,
    flat,
    fractions,
    runs_of,
    yolo,
)
from yolo_data import DataError, DataWarning, Loader, from_records, mix, open_index
from yolo_data.cli import main
from yolo_data.detect import Evaluator
from yolo_data.export import export, exporting
from yolo_data.index.image_bytes import ImageBytes

each_format = pytest.mark.parametrize("format", ["yolo", "coco", "shards"])
with_ids = pytest.mark.parametrize("format", ["coco", "shards"])
KEYPOINTS = ["left_eye", "right_eye", "no"]
FOLDERS = ["vid0", "vid1", "Vid0", "a.b", "é ü", "labels", "data", "~x", "50%", "a.jpg", "a.txt"]
FOLDERS += ["images", "val", "DET-train", "DET-val", ".hidden", "__MACOSX", "annotations", "C:"]
STEMS = ["f0", "F0", "f0_2", "a", "a.b", "a_b", "classes", "train", "é", "e\u0301", "%41", " a "]
STEMS += ["a\\b", "a\nb", "#?", "-", "猫", "n" * 250, ".", "\udcff", "README"]
NAMES = ["no", "007", "~", "null", "a: b", "#", "- a", "'", '"', "\\", "<<", "=", "*a", "é", "猫"]
NAMES += [
    "a\nb",
    "a\rb",
    "a\x85b",
    "a\u2028b",
    "a\tb",
    "a  b",
    "\ufeffa",
    "🐈",
    "",
    "a " * 90 + "a",
]
CROWD_RUNS = {"size": [48, 64], "counts": [48 * 50, 48 * 10, 48 * 4]}


def opened(data, task, split="train"):
    return open_index(data, split, {"dataset.task": task})


def by_content(index):
    images = ImageBytes(index)
    return {images.read(image): image for image in range(len(index))}


def random_records(rng, top, task, class_count):
    for number in range(8):
        way = [*rng.choice(FOLDERS, rng.integers(3)), f"{rng.choice(STEMS)}.png"]
        path = top.joinpath(*way)
        if path.exists() or any(map(Path.is_file, path.parents)):
            continue
        width, height = rng.integers(20, 50, 2).tolist()
        write(path, write(top / "draft.png", texture(width, height, number)).read_bytes())
        shape = (rng.integers(number == 0, 4), 3 if task == "pose" else 5, 2)
        points = rng.uniform(2, (width, height), shape)
        boxes = np.hstack([points.min(axis=1), points.max(axis=1)])
        record = {
            "image": path,
            "boxes": boxes,
            "classes": rng.integers(class_count, size=shape[0]),
        }
        if task == "segment":
            record["polygons"] = points
        elif task == "pose":
            record["keypoints"] = np.dstack([points, rng.integers(1, 3, shape[:2])])
        yield record


@each_format
@pytest.mark.parametrize("seed", range(6))
def test_whatever_is_written_is_read_back(tmp_path, seed, format):
    rng, task = np.random.default_rng(seed), ("detect", "segment", "pose")[seed % 3]
    names = [NAMES[place] for place in rng.permutation(len(NAMES))]
    splits = {
        split: from_records(list(random_records(rng, tmp_path / f"in{n}", task, len(names))), names)
        for n, split in enumerate(["train", "val"] if seed % 2 else [""])
    }
    out = export(splits.get("", splits), tmp_path / "out", format)
    for split, index in splits.items():
        again = opened(out, task, split or "train")
        assert again.names == index.names and not again.notes
        images, images_again = by_content(index), by_content(again)
        assert images.keys() == images_again.keys()
        for content, image in images.items():
            other = images_again[content]
            np.testing.assert_allclose(again.boxes(other), index.boxes(image), atol=1e-5)
            if task != "detect":
                ours, theirs = (
                    each.geometry.taken(np.arange(*each.box_offsets[place : place + 2]))
                    for each, place in ((again, other), (index, image))
                )
                np.testing.assert_allclose(ours.points, theirs.points, atol=1e-4)
                np.testing.assert_allclose(ours.keypoints, theirs.keypoints, atol=1e-4)


def test_more_class_names_than_a_config_could_hold_are_read_back(tmp_path):
    names = [f"{'Animalia_Chordata_Aves_' * 22}{number}" for number in range(2000)]
    record = {"image": texture(40, 30), "boxes": [[1, 1, 30, 20]], "classes": [1999]}
    out = export(from_records([record], names), tmp_path / "out")
    assert (out / "data.yaml").stat().st_size > 10**6 and open_index(out).names == tuple(names)


@each_format
def test_subfolders_are_kept_also_in_a_subset_and_a_second_export(tmp_path, format):
    ways = ["vid0/f0", "vid1/day/f0", "vid1/f0"]
    for way in ways:
        write_pair(tmp_path / f"a/images/train/{way}.png", tmp_path / f"a/labels/train/{way}.txt")
    first = open_index(export({"train": open_index(tmp_path / "a")}, tmp_path / "b", format))
    for name, images in (("all", [0, 1, 2]), ("one", [1])):
        top = export({"val": first.select(images=images)}, tmp_path / name) / "images/val"
        assert sorted(top.rglob("*.png")) == [top / f"{ways[image]}.png" for image in images]


def write_coco(top):
    """Its ids are in no order, and one annotation is a repeat, and one is empty."""
    mask = np.zeros((48, 64), bool)
    mask[5:15, 30:40] = True
    runs = {"size": [48, 64], "counts": runs_of(mask.T.ravel())}
    triangle = {"bbox": [8, 8, 32, 36], "segmentation": [flat(TRIANGLE)], "area": 500.5}
    objects = [
        {"id": 900, "category_id": 17, **triangle, "keypoints": [9, 9, 2, 20, 20, 1, 0, 0, 0]},
        {"id": 901, "category_id": 17, **triangle},
        {"id": 902, "category_id": 3, "bbox": [5, 5, 0, 0]},
        {"id": 7, "category_id": 3, "bbox": [50, 0, 10, 48], "iscrowd": 1, "area": 480},
        {"id": 55, "category_id": 3, "bbox": [30, 5, 10, 10], "segmentation": runs, "area": 100},
        {"id": 8, "category_id": 17, "bbox": [0, 40, 6, 6], "ignore": 1, "area": 30},
    ]
    objects[3]["segmentation"] = CROWD_RUNS
    categories = [
        {"id": 3, "name": "car", "supercategory": "vehicle"},
        {"id": 17, "name": "cat", "keypoints": KEYPOINTS, "skeleton": [[1, 2]]},
    ]
    for seed, split in enumerate(("train", "val")):
        write(top / split / "a.png", texture(64, 48, seed))
        write(top / split / "b.png", texture(64, 48, seed + 2))
        link = "http://me:secret@host/a.png?key=secret"
        content = {
            "images": [
                {"id": 42, "file_name": "b.png", "url": link},
                {"id": 5, "file_name": "a.png"},
            ],
            "annotations": [{"image_id": 42, **each} for each in objects],
            "categories": categories,
        }
        write(top / f"annotations/instances_{split}.json", json.dumps(content))
    return top


def coco_file(out, name="instances_train"):
    return json.loads((out / f"annotations/{name}.json").read_text())


def exported(data, out, format, *options):
    assert main(["export", str(data), "--out", str(out), "--format", format, *options]) == 0
    return out


@with_ids
def test_cocos_ids_areas_crowds_and_shapes_survive_without_a_task(tmp_path, format, capsys):
    first = exported(write_coco(tmp_path / "a"), tmp_path / "b", format)
    assert "not exported: url" in capsys.readouterr().err
    assert not any(b"secret" in file.read_bytes() for file in first.rglob("*") if file.is_file())
    content = coco_file(export({"train": open_index(first)}, tmp_path / "c", "coco"))
    assert [(each["id"], each["file_name"]) for each in content["images"]] == [
        (5, "a.png"),
        (42, "b.png"),
    ]
    assert [each["id"] for each in content["categories"]] == [3, 17]
    assert content["categories"][0]["supercategory"] == "vehicle"
    assert content["categories"][1]["skeleton"] == [[1, 2]]
    source = {each["id"]: each for each in coco_file(tmp_path / "a")["annotations"]}
    assert [each["id"] for each in content["annotations"]] == [900, 55, 7, 8]
    for annotation in content["annotations"]:
        assert {key: annotation[key] for key in source[annotation["id"]]} == source[
            annotation["id"]
        ]
    assert opened(first, "pose").geometry.skeleton == (tuple(KEYPOINTS), (1, 0, 2))


@pytest.mark.parametrize(("format", "scale"), [("coco", 1), ("shards", 1), ("shards", 0.5)])
def test_a_detection_in_a_crowd_costs_nothing_on_an_export(tmp_path, format, scale):
    pytest.importorskip("pycocotools")
    options = [] if scale == 1 else ["--max-side", "32"]
    out = exported(write_coco(tmp_path / "a"), tmp_path / "b", format, *options)
    cfg = {"model.image_size": 64}
    evaluator = Evaluator(out, cfg, verbose=False)
    rows = [[52, 10, 58, 30, 0.9, 0], [30, 5, 40, 15, 0.5, 0], [8, 8, 40, 44, 0.5, 1]]
    found = torch.tensor(rows) + torch.tensor([0, 8, 0, 8, 0, 0])
    with Loader(out, cfg, mode="val", batch_size=2) as loader:
        for batch in loader:
            evaluator.add(batch, [found[:0], found])
    assert evaluator.coco_scores().map == pytest.approx(1)


def test_ids_stay_in_a_subset_and_give_way_where_they_would_mislead(tmp_path):
    index = open_index(write_coco(tmp_path / "a"))

    def ids(name, chosen):
        out = export({"train": chosen}, tmp_path / name, "coco")
        assert open_index(out).names == chosen.names
        sections = ("images", "categories", "annotations")
        return [[each["id"] for each in coco_file(out)[section]] for section in sections]

    assert ids("subset", index.select({"cat": "pet"}, images=[1])) == [[42], [17], [900, 8]]
    assert ids("reordered", index.select(["cat", "car"])) == [[5, 42], [1, 2], [900, 55, 7, 8]]
    assert ids("twice", mix([index, index])) == [[1, 2, 3, 4], [3, 17], [*range(1, 9)]]
    dog = from_records(
        [{"image": texture(40, 30), "boxes": [[1, 1, 9, 9]], "classes": [0]}], ["dog"]
    )
    assert ids("mixed", mix([index, dog])) == [[5, 42, 43], [3, 17, 18], [900, 55, 7, 8, 901]]


def test_cocos_second_file_of_keypoints_is_exported_or_named(tmp_path):
    data = write_coco(tmp_path / "a")
    content = coco_file(data)
    content.update(categories=content["categories"][1:], annotations=content["annotations"][:1])
    write(data / "annotations/person_keypoints_train.json", json.dumps(content))
    splits = {"train": open_index(data).select({"car": "car", "cat": "pet"}, images=[1])}
    poses = opened(export(splits, tmp_path / "b", "coco"), "pose")
    assert poses.names == ("pet",) and poses.coco_ids[1:] == ([17], [42])
    assert poses.geometry.has_keypoints.tolist() == [True]
    with pytest.warns(DataWarning, match="keypoints of .*person_keypoints_train.json"):
        export(splits, tmp_path / "c", "shards")


def test_yolo_says_what_it_cannot_hold_and_boxes_only_leaves_out_the_shapes(tmp_path):
    index = open_index(write_coco(tmp_path / "a"))
    with pytest.warns(DataWarning) as caught:
        poses = opened(export(index, tmp_path / "b"), "pose")
    crowds, outlines = (str(each.message) for each in caught)
    assert "crowds and ignored regions (2)" in crowds and "outlines of 2 objects" in outlines
    assert poses.geometry.skeleton == (tuple(KEYPOINTS), (1, 0, 2))
    with pytest.warns(DataWarning, match="crowds"):
        out = export(index, tmp_path / "c", boxes_only=True)
    assert [len(row.split()) for row in (out / "labels/b.txt").read_text().splitlines()] == [5, 5]
    out = exported(tmp_path / "a", tmp_path / "d", "coco", "--boxes-only")
    assert not any("segmentation" in each for each in coco_file(out)["annotations"])


@pytest.mark.parametrize(
    ("last", "losses", "lengths"),
    [
        ([None, None], ["a rectangle stands for 1 object"], [[7, 9], [7], [5, 5]]),
        ([TRIANGLE, SQUARE], ["1 object, which do not fit", "left of 2"], [[5, 5], [7], [5, 5]]),
    ],
)
def test_yolo_loses_no_object_and_no_box_to_an_outline(tmp_path, last, losses, lengths):
    boxes = [[8, 8, 40, 44], [1, 1, 9, 9]]
    records = [
        {"image": texture(64, 48), "boxes": boxes[: len(p)], "classes": [0] * len(p), "polygons": p}
        for p in ([TRIANGLE, None], [TRIANGLE], last)
    ]
    index = from_records(records, ["thing"])
    with pytest.warns(DataWarning) as caught:
        out = export(index, tmp_path / "out")
    assert len(caught) == len(losses)
    assert all(loss in str(warning.message) for loss, warning in zip(losses, caught))
    np.testing.assert_allclose(open_index(out).box_rows, index.box_rows, atol=1e-6)
    files = sorted((out / "labels").iterdir())  # Ultralytics takes none with both kinds of row.
    assert [[len(row.split()) for row in f.read_text().splitlines()] for f in files] == lengths


@each_format
def test_oriented_boxes_need_no_task(tmp_path, format):
    box = '<box label="thing" xtl="9" ytl="20" xbr="50" ybr="30" rotation="{}"/>'
    data = cvat(tmp_path / "a", box.format(20) + box.format(0))
    out = export(open_index(data), tmp_path / "out", format)
    ours, theirs = (opened(each, "obb").geometry.polygons(0) for each in (out, data))
    np.testing.assert_allclose(ours, theirs, atol=1e-4)
    assert format == "coco" or "task: obb" in (out / "data.yaml").read_text()


@pytest.mark.parametrize("format", ["yolo", "shards"])
def test_a_manifests_channels_survive(tmp_path, format):
    index = open_index(yolo(tmp_path / "a", ROW, "channels: 1"))
    assert open_index(export(index, tmp_path / "out", format)).parts[0].stated_channels == 1
    with pytest.warns(DataWarning, match="model.input_channels to 1"):
        export(index, tmp_path / "coco", "coco")


def test_what_cannot_be_exported_rightly_is_refused(tmp_path):
    one, two = (
        open_index(yolo(tmp_path / str(n), ROW.strip() + " .5 .5 2" * n, f"kpt_shape: [{n}, 3]"))
        for n in (1, 2)
    )
    for splits in (mix([one, two]), {"train": one, "val": two}):
        with pytest.raises(DataError, match=r"different keypoints.*boxes_only"):
            export(splits, tmp_path / "out")
    index = open_index(yolo(tmp_path / "a", ROW))
    write(tmp_path / "a/labels/a.txt", f"0 {fractions(TRIANGLE)}")
    with pytest.raises(DataError, match="have changed since the index was opened"):
        export(index, tmp_path / "out")


def test_a_named_task_makes_no_object_background_unasked(tmp_path, capsys):
    data = yolo(tmp_path / "a", f"0 {fractions(TRIANGLE)}\n{ROW}0 .2 .2 .1 .1")
    command = ["export", str(data), "--out", str(tmp_path / "out"), "dataset.task", "segment"]
    assert main(command) == 1 and "dataset.missing_outlines" in capsys.readouterr().err
    assert main([*command, "dataset.missing_outlines", "box"]) == 0
    assert opened(tmp_path / "out", "segment").geometry.has_outline.tolist() == [True] * 3


def test_the_next_export_clears_only_what_a_killed_one_left(tmp_path, monkeypatch):
    index, parent = open_index(yolo(tmp_path / "a", ROW)), tmp_path / "exports"
    link_or_copy_images, dead = exporting.link_or_copy_images, tmp_path / "dead"

    def beside_another(*arguments):
        """A copy of a live export's folder is what a kill would leave, since it is not locked."""
        link_or_copy_images(*arguments)
        (live,) = parent.iterdir()
        shutil.copytree(live, dead, symlinks=True)
        monkeypatch.setattr(exporting, "link_or_copy_images", link_or_copy_images)
        export(index, parent / "second")

    monkeypatch.setattr(exporting, "link_or_copy_images", beside_another)
    assert len(open_index(export(index, parent / "first"))) == 1
    for name in ("killed", "added to", "locked"):
        shutil.copytree(dead, parent / f".{name}.x.partial", symlinks=True)
    write(parent / ".added to.x.partial/mine.txt", "")
    write(parent / ".third.mine.partial/data/mine.txt", "")
    (parent / ".link.partial").symlink_to(dead)
    before = set(os.listdir(parent))
    with open(next((parent / ".locked.x.partial").glob("*.lock"))) as mark:
        fcntl.flock(mark, fcntl.LOCK_EX)
        export(index, parent / "third")
    assert set(os.listdir(parent)) ^ before == {"third", ".killed.x.partial"}
    assert (dead / "data/images/a.png").exists()
