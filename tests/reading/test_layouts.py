"""Finding a YOLO dataset's images, labels and names."""

from pathlib import Path

import numpy as np
import pytest

from tests.helpers import ROW, config, texture, write, write_pair
from yolo_data import DataError, Loader, open_index
from yolo_data.index import summarise
from yolo_data.index.notes import Kind


def stems(index):
    return [Path(index.path(i)).stem for i in range(len(index))]


def write_splits(root, images="images/{}", labels="labels/{}", val="val"):
    for split, stem, class_id in (("train", "t", 0), (val, "v", 1)):
        image, label = root / images.format(split) / f"{stem}.jpg", root / labels.format(split)
        write_pair(image, label / f"{stem}.txt", f"{class_id} 0.5 0.5 0.25 0.5")
    return root


def assert_reads_splits(data):
    for split, stem, class_id in (("train", "t", 0), ("val", "v", 1)):
        index = open_index(data, split)
        assert stems(index) == [stem]
        assert {note.kind for note in index.notes} <= {Kind.UNUSED_MANIFEST}
        assert index.boxes(0).tolist() == [[class_id, 0.5, 0.5, 0.25, 0.5]]


@pytest.mark.parametrize(
    ("images", "labels", "val"),
    [
        ("images/{}", "labels/{}", "val"),
        ("{}/images", "{}/labels", "valid"),
        ("{}", "{}", "validation"),
        ("images/{}/day/1", "labels/{}/day/1", "val2017"),
        ("images/{}/images", "images/{}/labels", "val"),
        ("images/{}/images", "labels/{}/images", "val"),
        ("coco/images/{}", "coco/labels/{}", "val"),
    ],
)
def test_folder_layouts(tmp_path, images, labels, val):
    assert_reads_splits(write_splits(tmp_path / "images [é] #1 100%", images, labels, val))


@pytest.mark.parametrize(
    "paths",
    [
        "train: train/images\nval: valid/images",
        "path: .\ntrain: [train/images]\nvalid: valid\ntest:",
        "train: ../train/images\nval: ../valid/images",
        "path: /home/someone/datasets/pets\ntrain: train/images\nval: valid/images",
        "train: C:\\pets\\train\\images\nval: .\\valid\\images",
        "train: lists/t.txt\nval: [lists/v.txt]\ndownload: raise SystemExit",
    ],
)
def test_data_yaml_paths(tmp_path, monkeypatch, paths):
    root = write_splits(tmp_path / "pets", "{}/images", "{}/labels", "valid")
    write(root / "lists/t.txt", "../train/images/t.jpg\r\n\r\n")
    write(root / "lists/v.txt", f"\ufeff{root}/valid/images/v.jpg")
    file = write(root / "data.yaml", paths + "\nnames: [a, b]")
    write_pair(tmp_path / "other/train/images/x.jpg", tmp_path / "other/train/labels/x.txt")
    monkeypatch.chdir(tmp_path / "other")
    assert_reads_splits(file)
    assert_reads_splits("../pets")


def test_a_missing_split_is_not_taken_from_the_working_folder(tmp_path, monkeypatch):
    for folder, split in (("pets", "train"), ("other", "val")):
        write_pair(tmp_path / folder / split / "x.jpg", tmp_path / folder / split / "x.txt")
    monkeypatch.chdir(tmp_path / "other")
    manifest = write(tmp_path / "pets/data.yaml", "train: train\nval: val\nnames: [a]")
    with pytest.raises(DataError, match="'val: val' was not found"):
        open_index(manifest, "val")
    write(manifest, f"train: {tmp_path}/pets/train\nval: val\nnames: [a]")
    assert open_index(manifest, "val").paths() == [f"{tmp_path}/other/val/x.jpg"]


@pytest.mark.parametrize(
    "line",
    [
        "./images/train/t.jpg",
        "images\\train\\t.jpg",
        "data/images/train/t.jpg",
        '"/old/images/train/t.jpg"',
    ],
)
def test_image_lists(tmp_path, line):
    file = write(
        write_splits(tmp_path) / "mine.txt", f"# mine\n{line}\n./images/train/gone.jpg\n{line}"
    )
    index = open_index(file, "test")
    assert stems(index) == ["t"] and len(index.boxes(0)) == 1
    assert {note.kind for note in index.notes} == {Kind.MISSING_IMAGE, Kind.REPEATED_IMAGE}
    assert "used whole" in summarise(index)


def test_the_configured_list_comes_before_split_folders_and_data_yaml(tmp_path):
    write(write_splits(tmp_path) / "mine.txt", "./images/val/v.jpg")
    assert stems(open_index(tmp_path, cfg=config(file="mine.txt"))) == ["v"]
    write(tmp_path / "data.yaml", "train: images")
    assert stems(open_index(tmp_path, cfg=config(file="mine.txt"))) == ["v"]


@pytest.mark.parametrize(
    ("file", "content", "names"),
    [
        ("data.yaml", "names: [no, 1, 007, null]", ("no", "1", "007", "null")),
        ("data.yaml", "nc: 3\nnames:\n  2: é\n  0: a", ("a", "1", "é")),
        ("data.yaml", "nc: 3", ("0", "1", "2")),
        ("labels/val/classes.txt", "big cat\r\ndog \r\n\r\n", ("big cat", "dog")),
        ("classes.txt", "\ufeffa\nb", ("a", "b")),
        ("README.txt", "nothing", ("0", "1")),
    ],
)
def test_names(tmp_path, file, content, names):
    write(write_splits(tmp_path) / file, content)
    for index in (open_index(tmp_path, "val"), open_index(tmp_path / "images/val")):
        assert index.names == names
        assert [note.kind for note in index.notes] == [Kind.UNNAMED_CLASS] * ("é" in names)


def test_file_names_litter_and_unpaired_files(tmp_path):
    for name in ("a.JPG", "a.jpg.jpg", "b_jpg.rf.12ab.jpg", "写真 1.png", "10.jpg", "2.jpg"):
        write_pair(tmp_path / "images" / name, (tmp_path / "labels" / name).with_suffix(".txt"))
    for litter in ("images/._a.jpg", "images/Thumbs.db", "__MACOSX/images/a.jpg", "labels/._a.txt"):
        write(tmp_path / litter, b"\xff\xfe")
    write(tmp_path / "images/a.png", texture(20, 20))
    write(tmp_path / "images/background.jpg", texture(20, 20))
    write(tmp_path / "labels/orphan.txt", ROW)
    index = open_index(tmp_path)
    assert stems(index) == ["10", "2", "a", "a.jpg", "a", "b_jpg.rf.12ab", "background", "写真 1"]
    assert [len(index.boxes(i)) for i in range(8)] == [1, 1, 1, 1, 1, 1, 0, 1]
    kinds = [note.kind for note in index.notes]
    assert kinds == [Kind.NO_LABEL_FILE, Kind.SHARED_LABEL_FILE, Kind.NO_IMAGE]
    with pytest.raises(DataError, match=r"background\.jpg.*dataset\.strict"):
        open_index(tmp_path, cfg=config(keys={"dataset.strict": True}))


def test_links_are_followed_but_not_resolved(tmp_path):
    write(tmp_path / "store/a.jpg", texture(20, 20))
    write(tmp_path / "set/labels/a.txt", ROW)
    (tmp_path / "set/images").symlink_to(tmp_path / "store")
    (tmp_path / "store/loop").symlink_to(tmp_path / "store")
    index = open_index(tmp_path / "set")
    assert len(index) == len(index.boxes(0)) == 1


def test_boxes_returns_a_copy_and_checks_its_argument(tmp_path):
    index = open_index(write_splits(tmp_path))
    index.boxes(0)[:] = 9
    assert index.boxes(np.int64(-1)).tolist() == [[0, 0.5, 0.5, 0.25, 0.5]]
    with pytest.raises(IndexError):
        index.boxes(1)


@pytest.mark.parametrize(
    ("files", "data", "message"),
    [
        ({}, "nowhere", "nowhere does not exist"),
        ({"empty/notes.md": ""}, "empty", "No images were found in"),
        ({"bad/a.jpg": "text"}, "bad", r"no usable image.*a\.jpg: a file is not a readable image"),
        ({"x/images/test/a.jpg": ""}, "x", "no 'train' split. Splits found: test"),
        ({"data.yaml": "val: images/val"}, ".", "no 'train' split. Splits found: val"),
        ({"data.yaml": "train: pics/train2"}, ".", "'train: pics/train2' was not found. Tried"),
        ({"data.yaml": "train: [images"}, ".", r"data\.yaml:1: not valid YAML"),
        (
            {"data.yaml": "train: images\nnc: 3\nnames: [a]"},
            ".",
            "'nc' is 3, but there are 1 names",
        ),
        ({"data.yaml": "train: images\nnames: a b"}, ".", "'names' should be a list"),
        ({"data.yaml": "names:\n 0: a\n 0: b"}, ".", r"data\.yaml:3.*appears twice"),
        ({"classes.txt": "a\n\nb"}, ".", r"classes\.txt:2: a blank line"),
        ({"labels/train/t.txt": ROW.encode("utf-16")}, ".", r"t\.txt is not UTF-8"),
        (
            {"labels/train/t.txt": "0 20 15 8 8"},
            ".",
            r"no usable box.*t\.txt:1: a row has pixel values",
        ),
    ],
)
def test_bad_input_is_refused_in_one_line(tmp_path, files, data, message):
    write_splits(tmp_path)
    for name, content in files.items():
        write(tmp_path / name, content)
    with pytest.raises(DataError, match=message) as caught:
        open_index(tmp_path / data)
    assert "\n" not in str(caught.value)


def test_images_without_labels_serve_test_mode_alone(tmp_path):
    write(tmp_path / "images/a.jpg", texture(20, 20))
    assert len(Loader(tmp_path, config(), mode="test")) == 1
    with pytest.raises(DataError, match=f"looked for in {tmp_path / 'labels'}"):
        Loader(tmp_path, config())


def write_images(root, *paths):
    for path in paths:
        write_pair(root / f"{path}.jpg", root / f"{path.replace('images', 'labels')}.txt")


@pytest.mark.parametrize(
    "val", ["/mnt/holdout/images", "nigth/images/val", "[images/val, night/images/val]", "../test"]
)
def test_a_split_that_is_missing_is_not_replaced_by_other_images(tmp_path, val):
    write(write_splits(tmp_path) / "data.yaml", f"train: images/train\nval: {val}")
    with pytest.raises(DataError, match="was not found"):
        open_index(tmp_path, "val")


def test_a_foreign_prefix_may_hold_the_name_of_a_split(tmp_path):
    write(
        write_splits(tmp_path) / "data.yaml", "train: /bob/training/images/train\nval: lists/v.txt"
    )
    write(tmp_path / "lists/v.txt", "images/val/v.jpg")
    assert_reads_splits(tmp_path)


def test_roboflows_prefix_is_stray_even_inside_another_export(tmp_path):
    write_images(tmp_path, "train/images/outer")
    root = write_splits(tmp_path / "inner", "{}/images", "{}/labels")
    write(root / "data.yaml", "train: ../train/images\nval: ../val/images\nroboflow: {version: 1}")
    assert_reads_splits(root)


@pytest.mark.parametrize("prefix", ["", "/old/"])
def test_a_missing_listed_image_is_not_replaced_by_a_namesake(tmp_path, prefix):
    write_images(tmp_path, "1", "cam2/2")
    index = open_index(write(tmp_path / "a.list", f"{prefix}cam2/1.jpg\n{prefix}cam2/2.jpg"))
    assert stems(index) == ["2"] and [note.kind for note in index.notes] == [Kind.MISSING_IMAGE]


def test_lists_of_names_that_disagree_are_refused(tmp_path):
    write_images(tmp_path, "day/a", "night/a")
    write(tmp_path / "day/classes.txt", "cat")
    write(tmp_path / "night/classes.txt", "cat\ndog")
    assert open_index(tmp_path).names == ("cat", "dog")
    write(tmp_path / "night/classes.txt", "dog\ncat")
    with pytest.raises(DataError, match="different names to the same class ids"):
        open_index(tmp_path)


@pytest.mark.parametrize(
    "names",
    [
        {"classes.txt": "cat"},
        {"dataset.yaml": "names: [cat]"},
        {"data.yaml": "nc: 1", "classes.txt": "cat"},
    ],
)
def test_a_dataset_called_training_keeps_its_names_and_leaves_out_its_masks(tmp_path, names):
    write(tmp_path / "data.yaml", "names: [car]")
    write_images(tmp_path / "training", "images/a")
    write(tmp_path / "training/masks/a.png", texture(20, 20))
    for file, content in names.items():
        write(tmp_path / "training" / file, content)
    index = open_index(tmp_path / "training")
    assert (len(index), index.names) == (1, ("cat",))


def test_splits_of_any_year_and_a_class_folder_called_train(tmp_path):
    write_images(
        tmp_path, "a/images/train2014/t", "a/images/val2014/v", "b/images/train/t", "b/images/bus/u"
    )
    assert stems(open_index(tmp_path / "a", "val")) == ["v"]
    kinds = [note.kind for note in open_index(tmp_path / "b").notes]
    assert kinds == [Kind.UNUSED_FOLDER, Kind.UNUSED_LABELS]


def test_accents_match_whether_or_not_they_are_composed(tmp_path):
    write_pair(tmp_path / "images/e\u0301.jpg", tmp_path / "labels/\xe9.txt")
    for data in (tmp_path, write(tmp_path / "a.list", "images/\xe9.jpg")):
        assert len(open_index(data).boxes(0)) == 1


def test_splits_whose_lists_of_names_disagree_are_refused(tmp_path):
    write(write_splits(tmp_path) / "labels/train/classes.txt", "cat\ndog")
    write(tmp_path / "labels/val/classes.txt", "dog\ncat")
    with pytest.raises(DataError, match="different names"):
        open_index(tmp_path)


def test_an_image_called_test_is_not_a_split_and_dataset_yaml_may_name_splits(tmp_path):
    write_images(tmp_path, "a", "test")
    assert stems(open_index(tmp_path)) == ["a", "test"]
    write(tmp_path / "dataset.yaml", "train: a.list")
    write(tmp_path / "a.list", "a.jpg")
    assert stems(open_index(tmp_path)) == ["a"]


def test_images_and_labels_that_no_split_reads_are_noted(tmp_path):
    write_images(tmp_path, "images/train/day/a", "images/val/a", "images/train_2/a")
    write(tmp_path / "labels/train/night/b.txt", ROW)
    kinds = [note.kind for note in open_index(tmp_path).notes]
    assert kinds == [Kind.NO_IMAGE, Kind.UNUSED_FOLDER, Kind.UNUSED_LABELS]
