"""All formats give the same index, however their files were saved."""

import json
import random
import re

import pytest

from tests.helpers import config, texture, write
from tests.reading import writers as formats
from tests.reading.writers import SPLITS, assert_holds
from yolo_data import DataError, open_index
from yolo_data.index.notes import Kind

TEXT_SUFFIXES = (".txt", ".yaml", ".json", ".jsonl", ".xml", ".data", ".names", ".list")
SAVES = {
    "clean": lambda text: text.encode(),
    "windows": lambda text: (
        "\ufeff" + text.replace("\r", "").replace("\n", "\r\n") + "\r\n"
    ).encode(),
    "old mac": lambda text: text.replace("\r", "").replace("\n", "\r").encode(),
    "padded": lambda text: (text.replace("\r", "").replace("\n", "  \n") + "\n\n").encode(),
}


def text_files(root):
    return sorted(path for path in root.rglob("*") if path.suffix in TEXT_SUFFIXES)


@pytest.mark.parametrize("save", SAVES)
@pytest.mark.parametrize("writer", formats.WRITERS)
def test_one_dataset_in_every_format(tmp_path, writer, save):
    writer(tmp_path)
    for file in text_files(tmp_path):
        write(file, SAVES[save](file.read_bytes().decode()))
    for _ in ("scanned", "cached"):
        for split, items in SPLITS.items():
            index = open_index(tmp_path, split)
            assert_holds(index, items)
            assert not index.notes


@pytest.mark.parametrize("encoding", ["utf-16", "utf-16-le", "cp1252"])
@pytest.mark.parametrize("writer", formats.ONE_OF_EACH)
def test_another_encoding_is_read_alike_or_refused_with_the_remedy(tmp_path, writer, encoding):
    writer(tmp_path)
    for file in text_files(tmp_path):
        clean = file.read_bytes()
        write(file, clean.decode().encode(encoding))
        try:
            assert_holds(open_index(tmp_path), SPLITS["train"])
        except DataError as error:
            assert file.name in str(error) and "as UTF-8" in str(error)
        write(file, clean)


@pytest.mark.slow
@pytest.mark.parametrize("writer", formats.ONE_OF_EACH)
def test_a_damaged_file_is_read_or_reported_and_never_crashes(tmp_path, writer):
    writer(tmp_path)
    rng, outcomes = random.Random(0), set()
    scraps = [
        b"",
        b"null",
        b"[]",
        b"{}",
        b"-1",
        b"1e999",
        b'"x"',
        b"\n",
        b":",
        b"<a/>",
        b"\xff",
        b"&a;",
    ]
    for _ in range(75):
        file = rng.choice(text_files(tmp_path))
        clean = file.read_bytes()
        words = re.split(rb'("[^"]*"|[\w.]+)', clean)
        words[rng.choice(range(1, len(words), 2) or [0])] = rng.choice(scraps)
        write(file, b"".join(words))
        try:
            rows = open_index(tmp_path).box_rows
            assert ((rows[:, 1:] > 0) & (rows[:, 1:] <= 1)).all()
            outcomes.add("read")
        except DataError:
            outcomes.add("refused")
        write(file, clean)
    assert outcomes == {"read", "refused"}


def test_an_ambiguous_folder_says_how_to_choose(tmp_path):
    formats.labelimg_yolo(tmp_path)
    formats.write_files(tmp_path, "{}", "{}/{}.xml", formats.voc_text)
    formats.write_coco(tmp_path, "{}", "annotations/instances_{}.json")
    with pytest.raises(DataError, match=r"COCO JSON.*Pascal VOC.*YOLO labels.*dataset\.format"):
        open_index(tmp_path)
    for name, has_ids in (("yolo", False), ("voc", False), ("coco", True)):
        index = open_index(tmp_path, "val", config(keys={"dataset.format": name}))
        assert_holds(index, SPLITS["val"])
        assert bool(index.coco_ids) == has_ids
    write(tmp_path / "data.yaml", "train: val")
    assert_holds(open_index(tmp_path), SPLITS["val"])


@pytest.mark.parametrize(
    ("writer", "file", "count"),
    [
        (formats.coco, "annotations/instances_val2017.json", 2),
        (formats.roboflow_coco, "valid/_annotations.coco.json", 2),
        (formats.voc, "VOCdevkit/VOC2012/ImageSets/Main/val.txt", 2),
        (formats.voc, "VOCdevkit/VOC2012/Annotations/v 3.v1.xml", 1),
        (formats.labelimg_voc, "valid", 2),
        (formats.folder_coco, "val/val.json", 2),
    ],
)
def test_a_file_given_directly_serves_either_mode_with_the_classes_of_train(
    tmp_path, writer, file, count
):
    writer(tmp_path)
    index = open_index(tmp_path / file, "train")
    assert_holds(index, SPLITS["val"][:count])
    assert "used whole" in index.origin


@pytest.mark.parametrize("writer", formats.WRITERS)
def test_a_folder_that_only_wraps_a_dataset_keeps_its_splits(tmp_path, writer):
    writer(tmp_path / "download/pets")
    write(tmp_path / "README.md", "")
    assert_holds(open_index(tmp_path, "val"), SPLITS["val"])


def test_a_folder_of_several_datasets_is_refused(tmp_path):
    formats.ultralytics(tmp_path / "a"), formats.labelimg_yolo(tmp_path / "b")
    with pytest.raises(DataError, match="several datasets"):
        open_index(tmp_path)


def test_images_that_turn_up_later_are_found(tmp_path):
    formats.windows_coco(tmp_path)
    (tmp_path / "images/val").rename(tmp_path / "away")
    with pytest.raises(DataError, match="no usable image"):
        open_index(tmp_path, "val")
    (tmp_path / "away").rename(tmp_path / "images/val")
    assert_holds(open_index(tmp_path, "val"), SPLITS["val"])


def test_label_studio_exports(tmp_path):
    for item in SPLITS["train"]:
        item.save(tmp_path / "coco/images"), item.save(tmp_path / "yolo/images")
        write(tmp_path / f"yolo/labels/{item.name}.txt", formats.yolo_text(item))
    content = formats.coco_content(SPLITS["train"], "../../label-studio/media/upload/1/", (0, 1, 2))
    write(tmp_path / "coco/result.json", json.dumps(content))
    write(tmp_path / "yolo/classes.txt", "\n".join(formats.NAMES))
    write(
        tmp_path / "yolo/notes.json", json.dumps({"categories": content["categories"], "info": {}})
    )
    for name in ("coco", "yolo"):
        assert_holds(open_index(tmp_path / name), SPLITS["train"])


def edit(file, change):
    content = json.loads(file.read_text())
    change(content)
    write(file, json.dumps(content))


def first_box(**fields):
    return lambda content: content["annotations"].append({**content["annotations"][0], **fields})


def parent_category(content):
    content["categories"].append({"id": 0, "name": "things", "supercategory": "none"})


@pytest.mark.parametrize(
    ("change", "kind"),
    [
        (first_box(iscrowd=1, bbox=[1, 2, 3, 4]), None),
        (lambda c: c["annotations"][0].update(iscrowd=None, area=None, image_id="70"), None),
        (lambda c: c["images"][0].update(width=None, height=None), None),
        (first_box(), Kind.REPEATED_BOX),
        (first_box(image_id=5), Kind.UNKNOWN_IMAGE),
        (first_box(category_id=5), Kind.BAD_CLASS),
        (first_box(bbox=[1, 2, 3]), Kind.BBOX_COUNT),
        (first_box(bbox=[1, 2, 3, "x"]), Kind.NOT_NUMBERS),
        (first_box(bbox=[9, 9, -3, 4]), Kind.SWAPPED_CORNERS),
        (first_box(bbox=[1, 2, 3, 4], ignore=1), Kind.IGNORED_REGION),
        (first_box(bbox=[1, 2, 3, 4], bbox_mode=2), Kind.BBOX_MODE),
        (first_box(bbox=[1, 2, 0, 4]), Kind.NO_AREA),
        (first_box(bbox=[0.1, 0.2, 0.3, 0.4]), Kind.FRACTION_VALUES),
        (lambda c: c["images"].append({"id": 1, "file_name": "gone.jpg"}), Kind.MISSING_IMAGE),
        (lambda c: c["images"][0].update(width=0, height=0), Kind.STATED_SIZE),
        (lambda c: c["categories"].append({"id": 9, "name": "unused"}), None),
        (parent_category, Kind.PARENT_CATEGORY),
    ],
)
def test_untidy_coco(tmp_path, change, kind):
    formats.coco(tmp_path)
    open_index(tmp_path, "val")  # So that the cache has to notice the edit.
    edit(tmp_path / "annotations/instances_train2017.json", parent_category)
    edit(tmp_path / "annotations/instances_val2017.json", change)
    for _ in ("scanned", "cached"):
        index = open_index(tmp_path, "val")
        assert_holds(index, SPLITS["val"])
        assert [note.kind for note in index.notes] == [kind] * bool(kind)
        assert index.coco_ids[1:] == (["7", "1", "3"], [70, 69])


@pytest.mark.parametrize(
    "segmentation", [[], [[]], [[1, 2.5e-7], [3]], [["1"]], [[[1, 2], [3, 4]]], {"counts": [1, 2]}]
)
def test_any_segmentation_is_passed_over(tmp_path, segmentation):
    formats.coco(tmp_path)
    file = tmp_path / "annotations/instances_train2017.json"
    content = json.loads(file.read_text())
    content["annotations"][-1].update(note='"segmentation": [[1]]', segmentation=segmentation)
    write(file, json.dumps(content, indent=1))
    assert_holds(open_index(tmp_path), SPLITS["train"])


def test_a_coco_polygon_without_a_bbox_gives_its_enclosing_box(tmp_path):
    def to_polygons(content):
        for annotation in content["annotations"]:
            x, y, w, h = annotation["bbox"]
            annotation.update(
                bbox=[], segmentation=[[x, y, x + 1, y + 1, x, y + h], [x + w, y] * 3]
            )

    formats.coco(tmp_path)
    edit(tmp_path / "annotations/instances_train2017.json", to_polygons)
    assert_holds(open_index(tmp_path), SPLITS["train"])


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda c: c["images"][0].update(id=70), "two images have the id 70"),
        (lambda c: c["images"][1].pop("file_name"), r"images\[1\] needs an 'id' and a 'file_name'"),
        (lambda c: c.pop("images"), "no list of 'images'"),
        (lambda c: c.update(categories=[]), "no usable box.*invalid class"),
        (lambda c: [i.update(file_name=f"x{i['id']}.jpg") for i in c["images"]], "no usable image"),
    ],
)
def test_coco_that_cannot_be_read_is_refused(tmp_path, change, message):
    formats.coco(tmp_path)
    edit(tmp_path / "annotations/instances_train2017.json", change)
    with pytest.raises(DataError, match=message):
        open_index(tmp_path)


def voc_object(name, *corners):
    box = "".join(f"<{t}>{v}</{t}>" for t, v in zip(("xmin", "ymin", "xmax", "ymax"), corners))
    return f"<object><name>{name}</name><bndbox>{box}</bndbox></object></annotation>"


@pytest.mark.parametrize(
    ("old", "new", "kind"),
    [
        ("<annotation>", '\n<?xml version="1.0"?><annotation xmlns="urn:x">', None),
        (".5<", ",5 <", None),
        ("</annotation>", voc_object("é", 5, 5, 5, 9), Kind.NO_AREA),
        ("</annotation>", voc_object("é", 5, 5, 9), Kind.NOT_NUMBERS),
        ("</annotation>", voc_object("", 5, 5, 9, 9), Kind.BAD_CLASS),
        ("<width>", "<width>1", Kind.STATED_SIZE),
    ],
)
def test_untidy_voc(tmp_path, old, new, kind):
    formats.labelimg_voc(tmp_path)
    open_index(tmp_path)
    file = tmp_path / "train/t 0.v1.xml"
    assert old in file.read_text()
    write(file, file.read_text().replace(old, new))
    index = open_index(tmp_path)
    assert_holds(index, SPLITS["train"])
    assert [note.kind for note in index.notes] == [kind] * bool(kind)


def test_a_name_in_one_voc_split_renumbers_the_cached_classes_of_the_other(tmp_path):
    formats.labelimg_voc(tmp_path)
    before = open_index(tmp_path).box_rows[:, 0]
    write(tmp_path / "backup/t 0.v1.xml", "<annotation>" + voc_object("0 stray", 1, 1, 5, 5))
    SPLITS["val"][0]._replace(name="extra").save(tmp_path / "valid")
    write(tmp_path / "valid/extra.xml", "<annotation>" + voc_object("0 first", 1, 1, 5, 5))
    assert (open_index(tmp_path).box_rows[:, 0] == before + 1).all()


@pytest.mark.parametrize(
    ("folder", "split", "images", "boxes", "classes"),
    [
        ("coco128", "train", 128, 929, 80),
        ("coco-json", "val", 20, 215, 80),
        ("bccd", "train", 13, 236, 3),
        ("bccd", "val", 5, 86, 3),
        ("bccd-full", "train", 205, 2804, 3),
        ("bccd-full", "val", 87, 1137, 3),
        ("bccd-full", "test", 72, 945, 3),
        ("coco-instances", "train", 13, 73, 80),
        ("coco-instances", "val", 20, 109, 80),
        ("exports/dota8", "train", 4, 125, 15),
        ("exports/dota8", "val", 4, 8, 15),
        ("exports/dota", "train", 2, 65, 3),  # Of 68 rows, three lie outside their image.
        ("exports/labelme", "train", 3, 12, 6),  # Of 18 polygons, two are ignored and six are two.
        ("exports/cvat", "train", 8, 17, 20),
        ("exports/huggingface", "train", 8, 12, 2),
    ],
)
def test_public_samples(samples, folder, split, images, boxes, classes):
    index = open_index(samples / folder, split)
    assert (len(index), len(index.box_rows), len(index.names)) == (images, boxes, classes)


@pytest.mark.parametrize("others", [[], ["\u00e9te"]])
def test_voc_names_that_look_alike_are_one_class_and_keep_their_order(tmp_path, others):
    for number, name in enumerate(["e\u0301te", "fig", *others]):
        write(tmp_path / f"JPEGImages/{number}.jpg", texture(40, 30))
        write(tmp_path / f"Annotations/{number}.xml", "<annotation>" + voc_object(name, 1, 1, 9, 9))
    index = open_index(tmp_path)
    assert index.names == ("e\u0301te", "fig")
    assert index.box_rows[:, 0].tolist() == [0, 1, 0][: len(index)]
