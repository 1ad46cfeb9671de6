"""One generated dataset, and writers that lay it out as each labelling tool exports it."""

import json
from typing import NamedTuple
from urllib.parse import quote
from xml.sax.saxutils import escape, quoteattr

import numpy as np

from tests.helpers import texture, write

NAMES = ("<script>", "big cat", "é")  # Sorted, as VOC's are.
CATEGORY_IDS = (2, 10, 31)  # As text they would sort differently.


class Item(NamedTuple):
    name: str
    width: int
    height: int
    boxes: list  # Class, x0, y0, x1, y1, in pixels.

    def fractions(self):
        scale = [1, *[self.width, self.height] * 2]
        rows = [
            (c, (x0 + x1) / 2, (y0 + y1) / 2, x1 - x0, y1 - y0) for c, x0, y0, x1, y1 in self.boxes
        ]
        return np.reshape(rows, (-1, 5)) / scale

    def save(self, folder):
        write(folder / f"{self.name}.jpg", texture(self.width, self.height, self.width))


def generated():
    """Return the items of train and val. The first class is in train alone."""
    rng, splits = np.random.default_rng(0), {"train": [], "val": []}
    for number, count in enumerate([3, 0, 4, 1, 2]):
        split, (width, height) = "train" if number < 3 else "val", rng.integers(30, 90, 2).tolist()
        near = rng.integers(0, 28, (count, 2)) / 2
        far = np.array([width, height]) - rng.integers(0, 28, (count, 2)) / 2
        classes = [
            (place + number) % 3 if split == "train" else 2 - place for place in range(count)
        ]
        boxes = [(c, *a, *b) for c, a, b in zip(classes, near.tolist(), far.tolist())]
        splits[split].append(Item(f"{split[0]} {number}.v1", width, height, boxes))
    return splits


SPLITS = generated()


def yolo_text(item):
    return "".join(" ".join(map(str, row)) + "\n" for row in item.fractions())


def voc_text(item):
    tags = ("xmin", "ymin", "xmax", "ymax")
    objects = "".join(
        f"<object><part><name>paw</name><bndbox><xmin>1</xmin></bndbox></part>\n"
        f"<name>{escape(NAMES[class_id])}</name><difficult>1</difficult><bndbox>"
        + "".join(f"<{tag}>{value}</{tag}>" for tag, value in zip(tags, corners))
        + "</bndbox></object>\n"
        for class_id, *corners in item.boxes
    )
    size = f"<size><width>{item.width}</width><height>{item.height}</height></size>"
    return f"<annotation>\n<filename>renamed.png</filename>{size}\n{objects}</annotation>"


def coco_content(items, prefix="", ids=CATEGORY_IDS):
    images = [
        {
            "id": 70 - n,
            "file_name": f"{prefix}{item.name}.jpg",
            "width": item.width,
            "height": item.height,
        }
        for n, item in enumerate(items)
    ]
    annotations = [
        {"id": 1, "image_id": 70 - n, "category_id": ids[c], "bbox": [x0, y0, x1 - x0, y1 - y0]}
        for n, item in enumerate(items)
        for c, x0, y0, x1, y1 in item.boxes
    ]
    categories = [{"id": i, "name": name, "supercategory": "things"} for i, name in zip(ids, NAMES)]
    return {"categories": categories[::-1], "images": images[::-1], "annotations": annotations}


def write_files(root, images, labels=None, text=None, val="val"):
    """Write each split's images and label files, at paths in which `{}` is the split."""
    for split, items in zip(("train", val), SPLITS.values()):
        for item in items:
            item.save(root / images.format(split))
            if labels:
                write(root / labels.format(split, item.name), text(item))


def write_coco(root, images, file, prefix="", val="val"):
    write_files(root, images, val=val)
    for split, items, ids in zip(("train", val), SPLITS.values(), (CATEGORY_IDS, ("7", "1", "3"))):
        content = coco_content(items, prefix.format(split), ids)
        write(root / file.format(split), json.dumps(content, indent=1))


def ultralytics(root):
    write_files(root, "images/{}", "labels/{}/{}.txt", yolo_text)
    write(root / "data.yaml", f"train: images/train\nval: images/val\nnames: {json.dumps(NAMES)}")


def darknet(root):
    write_files(root, "obj_{}_data", "obj_{}_data/{}.txt", yolo_text, val="valid")
    for split, items in zip(("train", "valid"), SPLITS.values()):
        write(
            root / f"{split}.list", "".join(f"data/obj_{split}_data/{i.name}.jpg\n" for i in items)
        )
    write(root / "obj.names", "\n".join(NAMES))
    keys = "classes = 3\ntrain = data/train.list\nvalid=data/valid.list\nnames = data/obj.names\n"
    write(root / "obj.data", keys + "backup = backup/\n")


def labelimg_yolo(root):
    write_files(root, "{}", "{}/{}.txt", yolo_text)
    for split in SPLITS:
        write(root / split / "classes.txt", "\n".join(NAMES))


def coco(root):
    write_coco(root, "{}2017", "annotations/instances_{}2017.json")
    write(root / "annotations/captions_val2017.json", '{"images": [], "annotations": []}')


def cvat_coco(root):
    write_coco(root, "images/{}", "annotations/instances_{}.json", val="Validation")


def roboflow_coco(root):
    write_coco(root, "{}", "{}/_annotations.coco.json", val="valid")
    write(root / "README.dataset.txt", "Provided by a Roboflow user")


def folder_coco(root):
    write_coco(root, "{}", "{0}/{0}.json")


def cvat_tasks_coco(root):
    write_coco(root, "{}/images/default", "{}/annotations/instances_default.json")


def fiftyone_voc(root):
    write_files(root, "{}/data", "{}/labels/{}.xml", voc_text, val="validation")


def listed_voc(root):
    write_files(root, "JPEGImages", "Annotations/{1}.xml", voc_text)
    for split, items in SPLITS.items():
        write(root / f"{split}.txt", "".join(f"{item.name}.jpg\n" for item in items))


def windows_coco(root):
    write_coco(root, "images/{}", "{}.json", prefix="C:\\data\\images\\{}\\")


def voc(root):
    write_files(root / "VOCdevkit/VOC2012", "JPEGImages", "Annotations/{1}.xml", voc_text)
    for split, items in SPLITS.items():
        ids = "".join(f"{item.name}\r\n" for item in items)
        write(root / f"VOCdevkit/VOC2012/ImageSets/Main/{split}.txt", ids)


def labelimg_voc(root):
    write_files(root, "{}", "{}/{}.xml", voc_text, val="valid")


def split_voc(root):
    write_files(root, "{}/images", "{}/annotations/{}.xml", voc_text)


def labelme_text(item):
    """Every second box is a rectangle that was drawn backwards, and the others are polygons."""
    shapes = [
        {"label": NAMES[c], "shape_type": "rectangle", "points": [[x1, y1], [x0, y0]]}
        if place % 2
        else {"label": NAMES[c], "group_id": None, "points": [[x0, y0], [x1, y0], [x0 + 1, y1]]}
        for place, (c, x0, y0, x1, y1) in enumerate(item.boxes)
    ]
    sizes = {"imageWidth": item.width, "imageHeight": item.height}
    return json.dumps({"shapes": shapes, "imagePath": "..\\old.jpg", **sizes}, indent=1)


def dota_text(item):
    rows = (
        f"{x0} {y0 + 1} {x1 - 1} {y0} {x1} {y1 - 1} {x0 + 1} {y1} {NAMES[c]} {place % 2}\n"
        for place, (c, x0, y0, x1, y1) in enumerate(item.boxes)
    )
    return "imagesource:GoogleEarth\ngsd:null\n" + "".join(rows)


def cvat_text(items_by_subset):
    labels = "".join(f"<label><name>{escape(name)}</name></label>\n" for name in NAMES)
    images = "".join(
        f'<image name="{item.name}.jpg" subset="{subset}" width="{item.width}" '
        f'height="{item.height}">\n'
        + "".join(
            f'<box label={quoteattr(NAMES[c])} xtl="{x0}" ytl="{y0}" xbr="{x1}" ybr="{y1}"/>\n'
            for c, x0, y0, x1, y1 in item.boxes
        )
        + "</image>\n"
        for subset, items in items_by_subset.items()
        for item in items
    )
    return f"<annotations><meta><task><labels>{labels}</labels></task></meta>{images}</annotations>"


def metadata_text(items, prefix="", classes=NAMES):
    rows = (
        {
            "file_name": f"{prefix}{item.name}.jpg",
            "objects": {
                "bbox": [[x0, y0, x1 - x0, y1 - y0] for _, x0, y0, x1, y1 in item.boxes],
                "category": [classes[box[0]] for box in item.boxes],
            },
        }
        for item in items
    )
    return "".join(json.dumps(row) + "\n" for row in rows)


def labelme(root):
    write_files(root, "{}", "{}/{}.json", labelme_text)


def labelme_apart(root):
    write_files(root, "images/{}", "annotations/{}/{}.json", labelme_text)


def dota(root):
    write_files(root, "{}/images", "{}/labelTxt/{}.txt", dota_text)


def cvat_project(root):
    write_files(root, "images/{}", val="Validation")
    write(root / "annotations.xml", cvat_text(dict(zip(("train", "Validation"), SPLITS.values()))))


def cvat_tasks(root):
    write_files(root, "{}/images")
    for split, items in SPLITS.items():
        write(root / split / "annotations.xml", cvat_text({"default": items}))


def hugging_face(root):
    write_files(root, "{}", val="validation")
    for split, items in zip(("train", "validation"), SPLITS.values()):
        write(root / split / "metadata.jsonl", metadata_text(items))


def hugging_face_with_ids(root):
    write_files(root, "data/{}")
    texts = (metadata_text(items, f"data/{split}/", range(3)) for split, items in SPLITS.items())
    write(root / "metadata.jsonl", "".join(texts))
    write(root / "classes.txt", "\n".join(NAMES))


def lvis(root):
    write_files(root, "{}2017")
    for split, items in SPLITS.items():
        content = coco_content(items, f"http://images.example.org/{split}2017/")
        for image in content["images"]:
            image["coco_url"] = quote(image.pop("file_name"), ":/")
        write(root / f"lvis_v1_{split}.json", json.dumps(content))


def prefixed_yolo(root):
    write_files(root, "Pets-DET-{}/images", "Pets-DET-{}/labels/{}.txt", yolo_text, val="eval")
    write(root / "classes.txt", "\n".join(NAMES))


def nested_yolo(root):
    write_files(root, "images/day/{}", "Annotations/day/{}/{}.txt", yolo_text)
    write(root / "pets.yml", f"names: {json.dumps(NAMES)}")


def autosplit(root):
    write_files(root, "images", "labels/{1}.txt", yolo_text)
    write(root / "classes.txt", "\n".join(NAMES))
    for split, items in SPLITS.items():
        lines = "".join(f"./images/{item.name}.jpg\n" for item in items)
        write(root / f"autosplit_{split}.txt", lines)


def voc_by_class(root):
    write_files(root, "JPEGImages", "Annotations/{1}.xml", voc_text)
    for split, items in SPLITS.items():
        for name in ("cat", "dog"):
            lines = "".join(f"{item.name} -1\n" for item in items)
            write(root / f"ImageSets/Main/{name}_{split}.txt", lines)


def paddle_voc(root):
    write_files(root, "images", "annotations/{1}.xml", voc_text)
    for split, items in SPLITS.items():
        write(
            root / f"{split}.txt",
            "".join(f"images/{i.name}.jpg annotations/a.xml\n" for i in items),
        )


def voc_of_ids(root):
    write_files(root, "JPEGImages", "Annotations/{1}.xml", voc_text)
    for split, items in SPLITS.items():
        write(root / f"{split}.txt", "".join(f"{item.name}\n" for item in items))


def dota_as_downloaded(root):
    write_files(root, "{}/images", "{}/labelTxt-v1.0/labelTxt/{}.txt", dota_text)


def patches_coco(root):
    write_coco(root, "{}/patch 3", "pets_{}.json")


WRITERS = [ultralytics, darknet, labelimg_yolo, coco, cvat_coco, roboflow_coco, windows_coco]
WRITERS += [voc, labelimg_voc, split_voc, folder_coco, cvat_tasks_coco, fiftyone_voc, listed_voc]
WRITERS += [labelme, labelme_apart, dota, cvat_project, cvat_tasks, lvis]
WRITERS += [hugging_face, hugging_face_with_ids]
WRITERS += [prefixed_yolo, nested_yolo, autosplit, voc_by_class, patches_coco]
WRITERS += [paddle_voc, voc_of_ids, dota_as_downloaded]
ONE_OF_EACH = [ultralytics, darknet, coco, voc, labelme, dota, cvat_project, hugging_face]


def assert_holds(index, items):
    assert index.names == NAMES
    assert [index.path(i).rpartition("/")[2] for i in range(len(index))] == [
        f"{i.name}.jpg" for i in items
    ]
    for number, item in enumerate(items):
        np.testing.assert_allclose(index.boxes(number), item.fractions(), atol=1e-6)
