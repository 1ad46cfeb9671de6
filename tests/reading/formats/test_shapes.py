"""Labels that are not plain boxes, in every format, and formats that cannot be read."""

import json

import numpy as np
import pytest
from PIL import Image, ImageOps

from tests.helpers import config, texture, write
from tests.reading import writers as formats
from yolo_data import DataError, open_index
from yolo_data.index.notes import Kind
from yolo_data.reading.labels.masks import enclosing_box

SIZE = (200, 100)


def read(folder, name, content, cfg=None):
    """Return the corners in pixels of one image's boxes, and the kinds of the notes."""
    if not (folder / "a.jpg").exists():
        write(folder / "a.jpg", texture(*SIZE))
    write(folder / name, content if isinstance(content, (str, bytes)) else json.dumps(content))
    index = open_index(folder, cfg=cfg)
    boxes = index.boxes(0)[:, 1:] * np.tile(index.image_wh[0], 2)
    corners = np.hstack([boxes[:, :2] - boxes[:, 2:] / 2, boxes[:, :2] + boxes[:, 2:] / 2])
    return corners.round(2).tolist(), [note.kind for note in index.notes]


def coco(*changes, **image):
    plain = {"image_id": 1, "category_id": 1, "bbox": [20, 10, 40, 30]}
    return {
        "images": [{"id": 1, "file_name": "a.jpg", **image}],
        "annotations": [{"id": n, **plain, **change} for n, change in enumerate(changes)],
        "categories": [{"id": 1, "name": "pear"}],
    }


def voc(body):
    return f"<annotation>{body}</annotation>"


def cvat(shapes):
    return f'<annotations><image name="a.jpg">{shapes}</image></annotations>'


def labelme(*shapes):
    keys = ("label", "shape_type", "points", "group_id")
    return {"shapes": [dict(zip(keys, shape)) for shape in shapes]}


def bndbox(*corners):
    tags = zip(("xmin", "ymin", "xmax", "ymax"), corners)
    return f"<bndbox>{''.join(f'<{tag}>{value}</{tag}>' for tag, value in tags)}</bndbox>"


BOX, OTHER, UPRIGHT = [20, 10, 60, 40], [100, 10, 140, 40], [95, 20, 105, 80]
PEAR, TRIANGLE = (
    "<name>pear</name>",
    "<x1>20</x1><y1>10</y1><x2>60</x2><y2>10</y2><x3>60</x3><y3>40</y3>",
)
CVAT_BOX = '<box label="pear" xtl="20" ytl="10" xbr="60" ybr="40"/>'
SLASH, BACKSLASH = [20, 10, 60, 40, 20, 40], [60, 10, 20, 40, 20, 10]
CASES = {
    "a.xml": [
        (voc(f"<object>{PEAR}{bndbox(*BOX)}{bndbox(*OTHER)}</object>"), [BOX, OTHER], []),
        (voc(f"<objects><object>{PEAR}{bndbox(*BOX)}</object></objects>"), [BOX], []),
        (voc(f"<object>{PEAR}<polygon>{TRIANGLE}</polygon></object>"), [BOX], []),
        (
            voc(f"<object>{PEAR}{bndbox(*BOX)}<object>{PEAR}{bndbox(*OTHER)}</object></object>"),
            [BOX, OTHER],
            [],
        ),
        (
            voc(f"<object>{PEAR}{bndbox(*BOX)}{bndbox(60, 10, 20, 40)}</object>"),
            [BOX],
            [Kind.SWAPPED_CORNERS],
        ),
    ],
    "instances.json": [
        (coco({"bbox": BOX, "bbox_mode": 0}), [BOX], []),
        (coco({"bbox": BOX, "bbox_mode": "BoxMode.XYXY_ABS"}), [BOX], []),
        (coco({"bbox": [100, 50, 60, 10, 90], "bbox_mode": 4}), [UPRIGHT], [Kind.ROTATED]),
        (
            coco({"bbox": [70, 45, 60, 10], "attributes": {"rotation": 90}}),
            [UPRIGHT],
            [Kind.ROTATED],
        ),
        (coco({"segmentation": [SLASH]}, {"segmentation": [BACKSLASH]}), [BOX, BOX], []),
        (coco({"segmentation": [SLASH]}, {"segmentation": [SLASH]}), [BOX], [Kind.REPEATED_BOX]),
    ],
    "annotations.xml": [
        (
            cvat('<box label="a" xtl="70" ytl="45" xbr="130" ybr="55" rotation="270"/>'),
            [UPRIGHT],
            [Kind.ROTATED],
        ),
        (cvat('<polygon label="a" points="20,10;60,10;30.5,40"/>'), [BOX], []),
        (cvat('<ellipse label="a" cx="100" cy="50" rx="30" ry="5" rotation="90"/>'), [UPRIGHT], []),
        (
            cvat('<mask label="a" rle="0, 1200" left="20" top="10" width="40" height="30"/>'),
            [BOX],
            [],
        ),
        (
            cvat(f'{CVAT_BOX}<tag label="b"/><points label="c" points="1,1"/>'),
            [BOX],
            [Kind.NO_BOX] * 2,
        ),
        (cvat(f'{CVAT_BOX}<box label="pear" xtl="1"/>'), [BOX], [Kind.NOT_NUMBERS]),
    ],
    "a.json": [
        (labelme(*[("a", "rectangle", [b[:2], b[2:]], 0) for b in (BOX, OTHER)]), [BOX, OTHER], []),
        (labelme(("a", "circle", [[50, 50], [53, 54]])), [[45, 45, 55, 55]], []),
        (
            labelme(
                ("a", "polygon", [BOX[:2], BOX[2:]], 0), ("a", "mask", [OTHER[:2], OTHER[2:]], 0)
            ),
            [[20, 10, 140, 40]],
            [],
        ),
        (
            labelme(
                ("a", None, [BOX[:2], BOX[2:]], 1), ("a", "point", [[9, 9]], 1), ("__ignore__",)
            ),
            [BOX],
            [Kind.NO_BOX, Kind.IGNORED_REGION],
        ),
    ],
    "labelTxt/a.txt": [
        ("20 10 60 40 60 39 21 10 ship\n60 10 20 40 21 40 60 11 ship 1", [BOX, BOX], []),
        ("20 10 60 40 60 39 21 10 ship\n60 40 60 39 21 10 20 10 ship", [BOX], [Kind.REPEATED_BOX]),
        ("20 10 60 10 60 40 20 40 ship 0\n1 2 3 4 ship 0", [BOX], [Kind.NOT_A_ROW]),
    ],
    "metadata.jsonl": [
        ({"file_name": "a.jpg", "faces": {"bbox": [[20, 10, 40, 30]], "label": [0]}}, [BOX], []),
        ({"file_name": "a.jpg", "objects": [{"bbox": [20, 10, 40, 30], "label": "a"}]}, [BOX], []),
        (
            {
                "file_name": "a.jpg",
                "objects": {"bbox": [[20, 10, 40, 30]] * 2, "categories": [0, -1]},
            },
            [BOX],
            [Kind.BAD_CLASS],
        ),
    ],
    "a.txt": [
        ("0 .1 .1 .3 .4 .1 .4\n0 .3 .1 .1 .4 .1 .1", [BOX, BOX], []),
        ("0 .1 .1 .3 .4 .1 .4 .93", [BOX], [Kind.EXTRA_COLUMNS]),
        ("0 1 .2 .25 .2 .3\n0 7 .6 .25 .2 .3", [BOX, OTHER], [Kind.EXTRA_COLUMNS] * 2),
        ("0 .6 .25 .2 .3 .55 .2 .65 .3 .6 .35", [OTHER], [Kind.GUESSED_POSES]),
        ("0 .2 .25 .2 .3 .15 .2 2 0 0 0 .25 .3 1", [BOX], [Kind.GUESSED_POSES]),
    ],
}


@pytest.mark.parametrize(
    ("name", "content", "corners", "kinds"),
    [(name, *case) for name, cases in CASES.items() for case in cases],
    ids=lambda value: value if value in list(CASES) else "",
)
def test_a_shape_gives_its_enclosing_box_or_a_note(tmp_path, name, content, corners, kinds):
    assert read(tmp_path, name, content) == (corners, kinds)


@pytest.mark.parametrize("seed", range(20))
def test_polygons_of_one_length_are_not_taken_for_poses(tmp_path, seed):
    rng = np.random.default_rng(seed)
    angles = np.sort(rng.uniform(0, 2 * np.pi, (12, rng.integers(4, 9), 1)), axis=1)
    radii = rng.uniform(0.01, rng.uniform(0.02, 0.25), (12, 1, 2))
    rings = rng.uniform(0.25, 0.75, (12, 1, 2)) + radii * np.dstack(
        [np.cos(angles), np.sin(angles)]
    )
    rows = "".join(f"0 {' '.join(map(str, ring.ravel()))}\n" for ring in rings)
    corners, kinds = read(tmp_path, "a.txt", rows)
    expected = np.hstack([rings.min(axis=1), rings.max(axis=1)]) * np.tile(SIZE, 2)
    assert not kinds and np.allclose(corners, expected, atol=0.02)


def test_a_manifests_task_settles_that_rows_are_polygons(tmp_path):
    write(tmp_path / "data.yaml", "task: segment")
    assert read(tmp_path, "a.txt", "0 .6 .25 .2 .3 .55 .2 .65 .3 .6 .35") == (
        [[40, 20, 130, 35]],
        [],
    )


def test_the_convention_of_metadata_is_a_key(tmp_path):
    row = {"file_name": "a.jpg", "objects": {"bbox": [BOX], "category": [0]}}
    assert read(tmp_path, "metadata.jsonl", row, {"dataset.box_format": "xyxy"}) == ([BOX], [])


@pytest.mark.parametrize("seed", range(20))
def test_the_box_around_a_mask_matches_pycocotools(seed):
    masks, rng = pytest.importorskip("pycocotools.mask"), np.random.default_rng(seed)
    mask = np.zeros((37, 53), np.uint8, order="F")
    for _ in range(3):
        x, y = rng.integers(0, (53, 37))
        mask[y : y + rng.integers(1, 40), x : x + rng.integers(1, 20)] = 1
    packed = masks.encode(mask)
    changes = np.flatnonzero(np.diff(mask.ravel("F"), prepend=0, append=2))
    for counts in (packed["counts"].decode(), np.diff(changes, prepend=0).tolist()):
        assert enclosing_box({"size": [37, 53], "counts": counts}) == masks.toBbox(packed).tolist()


@pytest.mark.parametrize("orientation", [5, 6, 7, 8])
def test_boxes_that_were_drawn_before_exif_turned_the_image_follow_it(tmp_path, orientation):
    stored, exif = Image.new("L", SIZE), Image.Exif()
    stored.paste(255, BOX)
    exif[274] = orientation
    stored.save(tmp_path / "a.jpg", "PNG", exif=exif.tobytes())
    expected = list(ImageOps.exif_transpose(Image.open(tmp_path / "a.jpg")).getbbox())
    content = coco({}, width=200, height=100)
    assert read(tmp_path, "instances.json", content) == ([expected], [Kind.STORED_FRAME])

    from yolo_data.detect import Evaluator

    x, y, w, h = Evaluator(tmp_path)._truth.objects.xywh[0]
    assert [x, y, x + w, y + h] == expected


KITTI = "Van 0.00 0 1.2 20 10 60 40 2 1.8 4.5 3 1.6 20 1.3\n"
PANOPTIC = {**coco(), "annotations": [{"image_id": 1, "file_name": "a.png", "segments_info": []}]}


@pytest.mark.parametrize(
    ("name", "content", "title"),
    [
        ("label_2/a.txt", KITTI, "KITTI"),
        ("a.txt", KITTI, "KITTI"),
        ("annotations/a.txt", "684,8,273,116,1,4,0,0\n", "VisDrone"),
        ("boxes.csv", "ImageID,LabelName,XMin,XMax,YMin,YMax\na,/m/01,0,1,0,1", "Open Images"),
        ("boxes.csv", "image,class,x,y,w,h\na.jpg,pear,1,2,3,4", "table of boxes"),
        ("_annotations.csv", "a.jpg,1,2,3,4,pear\n", "table of boxes"),
        ("panoptic.json", json.dumps(PANOPTIC), "panoptic"),
        ("data/train-00000-of-00001.parquet", b"PAR1\0\xff", "Parquet"),
        ("via.json", '{"a.jpg": {"regions": []}}', "unknown format"),
        ("annotations.xml", "<annotations><track/></annotations>", "tracks of a video"),
    ],
    ids=lambda value: str(value)[:12],
)
def test_another_format_is_refused_by_its_files_and_its_name(tmp_path, name, content, title):
    write(tmp_path / "a.jpg", texture(*SIZE))
    file = write(tmp_path / name, content)
    with pytest.raises(DataError, match=title) as caught:
        open_index(tmp_path)
    assert str(file) in str(caught.value)
    with pytest.raises(DataError, match=file.name):
        open_index(file)


def test_a_format_of_the_first_release_wins_and_the_other_is_noted(tmp_path):
    formats.labelimg_yolo(tmp_path), formats.labelme(tmp_path)
    for key, unused in (("auto", ".json"), ("labelme", ".txt")):
        index = open_index(tmp_path, "val", config(keys={"dataset.format": key}))
        formats.assert_holds(index, formats.SPLITS["val"])
        noted = [note.path for note in index.notes if note.kind is Kind.UNUSED_LABELS]
        assert len(noted) == 5 and all(path.endswith(unused) for path in noted)


@pytest.mark.parametrize(
    "writer", [formats.labelme, formats.dota, formats.cvat_tasks, formats.hugging_face]
)
def test_names_that_only_look_the_same_in_one_split_are_the_same(tmp_path, writer):
    writer(tmp_path)
    for file in (path for path in (tmp_path / "train").rglob("*.*") if path.suffix != ".jpg"):
        text = file.read_text().replace("\\u00e9", "é").replace("é", "e\u0301")
        write(file, text.replace("big cat", "big\xa0cat").replace('"t 0', '" t\xa00'))
    formats.assert_holds(open_index(tmp_path), formats.SPLITS["train"])


@pytest.mark.parametrize("name", ["annotations.xml", "metadata.jsonl"])
def test_an_empty_annotation_file_is_refused(tmp_path, name):
    with pytest.raises(DataError, match=name):
        read(tmp_path, name, "")
