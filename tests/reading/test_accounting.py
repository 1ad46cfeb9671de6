"""Every file is used or named, shared images are warned of, and every key is obeyed or refused."""

import json
import os
import random
import shutil
import warnings
from pathlib import Path

import pytest

from tests.helpers import ROW, config, texture, write, write_dataset, write_pair
from tests.reading import writers as formats
from tests.reading.writers import NAMES, SPLITS, assert_holds
from yolo_data import DataError, Dataset, DataWarning, Loader, open_index
from yolo_data.cli import main
from yolo_data.index import summarise
from yolo_data.index.notes import Kind

ITEM = SPLITS["train"][0]
STRAYS = {
    ".jpg": texture(20, 20),
    ".gif": texture(20, 20),
    ".jxl": b"\xff\x0a",
    ".txt": ROW,
    ".list": "a.jpg\n",
    ".xml": formats.voc_text(ITEM),
    ".json": formats.labelme_text(ITEM),
    ".csv": "file,xmin,ymin,xmax,ymax\n",
    ".yaml": f"names: {json.dumps(NAMES)}",
    ".names": "cat\n",
}


def everything_said(root):
    """Return the paths that some split reads, and all notes. A refusal names its cause."""
    used, notes = set(), []
    for split in ("train", "val", "test"):
        try:
            index = open_index(root, split)
        except DataError as error:
            assert split == "test" or "stray" in str(error), error
            if "stray" in str(error):
                return None, None
            continue
        used.update(index.paths())
        notes += index.notes
    return used, notes


def is_named(path, notes):
    return any(
        note.path == str(path)
        or (Path(note.path) in path.parents and str(path.relative_to(note.path)) in note.detail)
        for note in notes
    )


def content(root):
    indexes = [open_index(root, split) for split in SPLITS]
    return [(index.names, index.paths(), index.fingerprint) for index in indexes]


@pytest.mark.parametrize("seed", range(2))
@pytest.mark.parametrize("writer", formats.WRITERS)
def test_every_file_of_a_generated_layout_is_used_or_named(tmp_path, writer, seed):
    rng, root = random.Random(f"{writer.__name__} {seed}"), tmp_path / "data"
    writer(root)
    open_index(root), open_index(root, "val")  # So that the caches have to notice.
    folders = sorted(path for path in (root, *root.rglob("*")) if path.is_dir())
    strays = []
    for number in range(rng.randint(1, 6)):
        folder = rng.choice(folders) / rng.choice(["", "", "extra", "old/2019", "labels_v2"])
        suffix = rng.choice(list(STRAYS))
        strays.append(write(folder / f"stray {number}{suffix}", STRAYS[suffix]))
    used, notes = everything_said(root)
    if used is None:
        return
    for path in root.rglob("*"):
        if path.suffix in (".jpg", ".gif"):
            assert str(path) in used or is_named(path, notes), path
    before = content(root)
    for path in (path for path in strays if not is_named(path, notes) and str(path) not in used):
        # A file that no note names must be one that is read, so that other content shows.
        write(path, "names: [other]" if path.suffix == ".yaml" else "\0")
        try:
            assert content(root) != before or is_named(path, everything_said(root)[1]), path
        except DataError:
            return


def test_a_folder_of_many_unused_files_has_one_note(tmp_path):
    formats.ultralytics(tmp_path)
    for number in range(30):
        write_pair(tmp_path / f"more/images/{number}.jpg", tmp_path / f"more/labels/{number}.txt")
    images, labels = open_index(tmp_path / "data.yaml").notes
    assert (images.path, labels.path) == (str(tmp_path / "more"), str(tmp_path / "more/labels"))
    assert str(images).endswith("and 20 more)") and "data.yaml" in images.remedy


def test_files_that_are_not_data_are_not_noted(tmp_path):
    formats.ultralytics(tmp_path)
    write(tmp_path / "requirements.txt", "torch\n"), write(tmp_path / "hyp.yaml", "val: true")
    write(tmp_path / "results.csv", "epoch,loss\n1,2"), write(tmp_path / "info.json", "{}")
    (tmp_path / "latest").symlink_to(tmp_path / "images/train")
    os.mkfifo(tmp_path / "log.txt")
    assert not open_index(tmp_path).notes


def test_one_inventory_serves_later_runs_and_the_other_split(tmp_path, monkeypatch):
    formats.coco(tmp_path)
    write(tmp_path / "more/a.jpg", texture(20, 20))
    (note,) = open_index(tmp_path, "train").notes
    monkeypatch.setattr("yolo_data.reading.label_cache.take_inventory", None)
    assert [open_index(tmp_path, split).notes for split in SPLITS] == [(note,)] * 2


def test_nameless_splits_have_one_count_of_classes(tmp_path):
    write_pair(tmp_path / "train/a.jpg", tmp_path / "train/a.txt", ROW + "9 junk")
    write_pair(tmp_path / "val/b.jpg", tmp_path / "val/b.txt")
    assert open_index(tmp_path, "val").names == ("0",)
    write(tmp_path / "train/a.txt", ROW + "2.0 .5 .5 .1 .1")
    assert open_index(tmp_path, "val").names == open_index(tmp_path).names == ("0", "1", "2")


def test_a_manifest_of_any_name_is_obeyed_and_two_that_differ_are_refused(tmp_path):
    formats.ultralytics(tmp_path)
    (tmp_path / "data.yaml").unlink()
    write(tmp_path / "pets.yaml", f"train: images/val\nval: /gone/val\nnames: {json.dumps(NAMES)}")
    for split in SPLITS:  # Its val is stale, so the folder of that name serves.
        assert_holds(open_index(tmp_path, split), SPLITS["val"])
    write(tmp_path / "other.yaml", "names: [a, b, c]")
    with pytest.raises(DataError, match=r"different names.*name one of these files"):
        open_index(tmp_path)


@pytest.mark.parametrize(
    "text",
    ["path: ../other\ntrain: train\nnames: [x]", "train: 0.8", "train: train.py", "train: gone"],
)
def test_a_yaml_of_another_dataset_or_program_is_only_noted(tmp_path, text):
    formats.labelimg_yolo(tmp_path / "pets"), formats.labelimg_yolo(tmp_path / "other")
    write(tmp_path / "pets/train.py", "import torch")
    file = write(tmp_path / "pets/params.yaml", text)
    index = open_index(tmp_path / "pets")
    assert_holds(index, SPLITS["train"])
    assert "/pets/" in index.path(0) and [note.path for note in index.notes] == [str(file)]


@pytest.mark.parametrize(
    "folders",
    [("train_station", "crash_test"), ("test_drive", "eval_rig"), (".", "runs/train", "runs/val")],
)
def test_folders_that_merely_mention_a_split_are_not_splits(tmp_path, folders):
    for folder in folders:
        write_pair(tmp_path / folder / "a.jpg", tmp_path / folder / "a.txt")
    assert len(open_index(tmp_path)) == len(folders)


def test_an_original_beside_its_jpeg_is_noted_and_not_read(tmp_path):
    formats.voc(tmp_path)
    original = write(tmp_path / f"VOCdevkit/VOC2012/JPEGImages/{ITEM.name}.gif", texture(20, 20))
    index = open_index(tmp_path)
    assert_holds(index, SPLITS["train"])
    assert [note.path for note in index.notes] == [str(original)]


def test_two_files_that_describe_one_image_are_refused(tmp_path):
    formats.cvat_project(tmp_path)
    shutil.copy(tmp_path / "annotations.xml", tmp_path / "annotations_old.xml")
    with pytest.raises(DataError, match="both describe"):
        open_index(tmp_path)


def test_datasets_that_a_manifest_joins_must_number_their_classes_alike(tmp_path):
    for name, names in (("a", "[cat]"), ("b", "[car]")):
        write_pair(tmp_path / name / "images/1.jpg", tmp_path / name / "labels/1.txt")
        write(tmp_path / name / "data.yaml", f"names: {names}")
    write(tmp_path / "data.yaml", "train: [a/images, b/images]\nnames: [cat]")
    with pytest.raises(DataError, match=r"different names.*mix\(\)"):
        open_index(tmp_path)
    write(tmp_path / "data.yaml", "train: a/images\nval: b/images/1.jpg\nnames: [cat]")
    assert Kind.OTHER_NAMES in [note.kind for note in open_index(tmp_path, "val").notes]


@pytest.mark.parametrize("writer", formats.ONE_OF_EACH)
def test_a_list_that_is_kept_elsewhere_finds_its_images_dataset(tmp_path, writer):
    writer(tmp_path / "sets/pets")
    paths = open_index(tmp_path / "sets/pets", "val").paths()
    for file in ("lists/mine.txt", "sets/mine.txt"):
        assert_holds(open_index(write(tmp_path / file, "\n".join(paths))), SPLITS["val"])
    cfg = {"dataset.train.file": str(tmp_path / "lists/mine.txt")}
    assert_holds(open_index(tmp_path / "sets/pets", "train", cfg), SPLITS["val"])


def test_an_image_is_found_by_name_only_if_its_split_has_just_one(tmp_path):
    formats.patches_coco(tmp_path)
    first, second = (tmp_path / f"val/patch 3/{item.name}.jpg" for item in SPLITS["val"])
    write(tmp_path / "train/patch 3" / first.name, first.read_bytes())
    write(tmp_path / "val/patch 4" / second.name, second.read_bytes())
    index = open_index(tmp_path, "val")
    assert index.paths() == [str(first)] and index.notes[0].kind is Kind.MISSING_IMAGE


def sharing_warnings(data, cfg=None):
    """Return what a loader says in train mode, and in test mode."""
    said = []
    for mode in ("train", "val"):
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            Loader(data, cfg or config(), mode=mode, device="cpu").close()
        said.append(" ".join(str(w.message) for w in caught if w.category is DataWarning))
    return said


@pytest.mark.parametrize("way", ["listed", "copied"])
def test_both_loaders_and_check_tell_of_shared_images(tmp_path, way, capsys):
    formats.autosplit(tmp_path)
    assert sharing_warnings(tmp_path) == ["", ""]
    name = f"{ITEM.name}.jpg" if way == "listed" else "copy.jpg"
    write(tmp_path / "images" / name, (tmp_path / f"images/{ITEM.name}.jpg").read_bytes())
    with open(tmp_path / "autosplit_val.txt", "a") as file:
        file.write(f"./images/{name}")
    assert all("share images" in text and name in text for text in sharing_warnings(tmp_path))
    assert main(["check", str(tmp_path)]) == 1 and "val shares 1 image" in capsys.readouterr().out


def test_one_datasets_val_in_anothers_train_is_warned_of(tmp_path):
    formats.ultralytics(tmp_path / "a")
    write_pair(tmp_path / "b/val/1.jpg", tmp_path / "b/val/1.txt")
    write(tmp_path / "b/train/1.txt", ROW)
    shutil.copy(tmp_path / "a/images/val/v 3.v1.jpg", tmp_path / "b/train/1.jpg")
    write(tmp_path / "b/classes.txt", "cat")
    assert all(
        "share 1 image" in text for text in sharing_warnings([tmp_path / "a", tmp_path / "b"])
    )


def test_a_val_list_of_training_images_is_warned_of(tmp_path):
    formats.ultralytics(tmp_path)
    for split, is_shared in (("train", True), ("val", False)):
        file = write(tmp_path / "my_val.txt", "\n".join(open_index(tmp_path, split).paths()))
        cfg = config(keys={"dataset.train_on_val": True})
        assert bool(sharing_warnings(file, cfg)[1]) == is_shared


@pytest.mark.parametrize("name", ["train.txt", "ImageSets/Main/train.txt"])
def test_a_list_of_voc_is_found_however_it_is_named(tmp_path, name):
    formats.voc(tmp_path)
    assert_holds(open_index(tmp_path, "val", {"dataset.test.file": name}), SPLITS["train"])


def test_a_given_annotation_file_is_val(tmp_path):
    formats.coco(tmp_path)
    for key in ("file", "annotation"):
        cfg = {f"dataset.test.{key}": "annotations/instances_train2017.json"}
        assert_holds(open_index(tmp_path, "val", cfg), SPLITS["train"])


@pytest.mark.parametrize("writer", formats.ONE_OF_EACH)
@pytest.mark.parametrize(
    "keys",
    [
        {"dataset.test.file": "vla.txt"},
        {"dataset.test.annotation": "vla.json"},
        {"dataset.format": "lvis"},
        {"dataset.classes": ["dgo"]},
        {"dataset.val_fraction": 0.5, "dataset.test.file": "val.txt"},
    ],
    ids=lambda keys: next(iter(keys)),
)
def test_a_key_that_cannot_be_obeyed_is_refused_by_name(tmp_path, writer, keys):
    writer(tmp_path)
    with pytest.raises(DataError, match=next(iter(keys))):
        open_index(tmp_path, "val", keys)


def test_a_mistyped_name_is_refused_where_it_would_choose_the_dataset(tmp_path):
    formats.ultralytics(tmp_path / "pets")
    assert len(Dataset(tmp_path, config(keys={"dataset.name": "pets"}), "val")) == 2
    with pytest.raises(DataError, match=r"dataset\.name is 'pest'"):
        open_index(tmp_path, cfg={"dataset.name": "pest"})


def test_the_summary_says_when_training_has_no_augmentation(tmp_path, capsys):
    data = write_dataset(tmp_path / "data", 2)
    for text, is_said in (("", True), ("base: training-640\n", False)):
        Loader(data, write(tmp_path / "mine.yaml", text + "model: {image_size: 32}")).close()
        assert ("no augmentation" in capsys.readouterr().err) == is_said
    assert "no augmentation" not in summarise(open_index(data))


def test_clearing_an_archives_caches_unpacks_nothing(tmp_path, cache):
    formats.ultralytics(tmp_path / "pets")
    archive = shutil.make_archive(tmp_path / "pets", "zip", tmp_path, "pets")
    assert main(["cache", "clear", archive]) == 0 and not list(cache.iterdir())
    for data in (archive, tmp_path / "pets"):
        assert main(["cache", "build", str(data), "model.image_size", "32"]) == 0
    assert main(["cache", "clear", archive]) == 0
    left = [path.parent.name for path in cache.glob("*/*") if path.suffix != ".lock"]
    assert sorted(left) == sorted(["index", "journals", "pixels"] * 2)
