"""Reading outlines and keypoints from every format, and what is said of bad ones."""

import base64
import io
import json

import numpy as np
import pytest
from PIL import Image

from tests.helpers import assert_same, texture, write
from tests.plan.painted import centres, inside, iou
from tests.reading.one_image import (
    SQUARE,
    TRIANGLE,
    batch_of,
    beside,
    coco,
    cvat,
    filled,
    flat,
    fractions,
    keypoints_of,
    labelme,
    masks_of,
    notes_of,
    opened,
    runs_of,
    speckles,
    yolo,
)
from yolo_data import DataError, from_records, open_index
from yolo_data.export import export
from yolo_data.index.geometry import Skeleton
from yolo_data.index.notes import Kind
from yolo_data.support import limits

pytestmark = pytest.mark.filterwarnings("ignore:Train and val")


def voc_text(points):
    leaves = "".join(f"<x{n}>{x}</x{n}><y{n}>{y}</y{n}>" for n, (x, y) in enumerate(points, 1))
    box = "<bndbox><xmin>1</xmin><ymin>1</ymin><xmax>63</xmax><ymax>47</ymax></bndbox>"
    thing = f"<object><name>thing</name>{box}<polygon>{leaves}</polygon></object>"
    return f"<annotation>{thing}</annotation>"


def line_of(**objects):
    return json.dumps(
        {"file_name": "a.png", "objects": {"bbox": [[4, 4, 58, 40]], "category": [0], **objects}}
    )


WITH_A_POLYGON = {
    "yolo": lambda folder: yolo(folder, f"0 {fractions(SQUARE)}"),
    "coco": lambda folder: coco(folder, {"segmentation": [flat(SQUARE)]}),
    "coco, bare": lambda folder: coco(folder, {"segmentation": flat(SQUARE)}),
    "coco, as text": lambda folder: coco(folder, {"segmentation": [list(map(str, flat(SQUARE)))]}),
    "labelme": lambda folder: labelme(folder, {"points": SQUARE}),
    "labelme's rectangle": lambda f: labelme(
        f, {"points": SQUARE[2::-2], "shape_type": "rectangle"}
    ),
    "cvat": lambda f: cvat(f, '<polygon label="thing" points="44,20;60,20;60,36;44,36"/>'),
    "cvat's turned box": lambda f: cvat(
        f, '<box label="thing" xtl="44" ytl="20" xbr="60" ybr="36" rotation="90"/>'
    ),
    "dota": lambda folder: beside(folder, "a.txt", "44 20 60 20 60 36 44 36 thing 0"),
    "voc": lambda folder: beside(folder, "a.xml", voc_text(SQUARE)),
    "huggingface": lambda f: beside(f, "metadata.jsonl", line_of(segmentation=[[flat(SQUARE)]])),
}


@pytest.mark.parametrize("name", WITH_A_POLYGON)
def test_every_format_gives_its_polygon_also_from_the_cache(tmp_path, name):
    data = WITH_A_POLYGON[name](tmp_path)
    for _ in range(2):
        assert (masks_of(data) == [filled(SQUARE)]).all() and not notes_of(data, "segment")
    oriented = batch_of(data, "obb").oriented_to_original()[0, 0]
    np.testing.assert_allclose(oriented[:4], [52, 28, 16, 16], atol=1e-3)
    assert open_index(data).geometry is None


def test_the_parts_of_an_object_are_one_mask(tmp_path):
    grouped = [{"points": points, "group_id": 3} for points in (TRIANGLE, SQUARE)]
    in_coco = coco(tmp_path / "coco", {"segmentation": [flat(TRIANGLE), flat(SQUARE)]})
    for data in (in_coco, labelme(tmp_path / "labelme", *grouped)):
        assert (masks_of(data) == [filled(TRIANGLE, SQUARE)]).all()


@pytest.mark.parametrize("seed", range(4))
def test_a_mask_comes_back_pixel_for_pixel(tmp_path, seed):
    tools, mask = pytest.importorskip("pycocotools.mask"), speckles(seed)
    mask[:, :seed] = False
    text = tools.encode(np.asfortranarray(mask, np.uint8))["counts"].decode()
    both = (
        {"segmentation": {"counts": c, "size": [48, 64]}} for c in (text, runs_of(mask.T.ravel()))
    )
    assert (masks_of(coco(tmp_path / "coco", *both)) == [mask, mask]).all()

    mask[:5], png = False, io.BytesIO()
    runs = str(runs_of(mask[5:, seed:].ravel()))[1:-1]
    element = (
        f'<mask label="thing" rle="{runs}" left="{seed}" top="5" width="{64 - seed}" height="43"/>'
    )
    Image.fromarray(mask[5:, seed:].astype(np.uint8)).save(png, "PNG")
    shape = {"shape_type": "mask", "points": [[seed, 5], [63, 47]]}
    shape["mask"] = base64.b64encode(png.getvalue()).decode()
    for data in (cvat(tmp_path / "cvat", element), labelme(tmp_path / "labelme", shape)):
        assert (masks_of(data) == [mask]).all()


def test_circles_and_ellipses_are_round(tmp_path):
    x, y = centres(64, 48)
    circle = labelme(tmp_path / "a", {"shape_type": "circle", "points": [[30, 24], [42, 40]]})
    assert iou(masks_of(circle)[0], np.hypot(x - 30, y - 24) < 20) > 0.995
    ellipse = cvat(
        tmp_path / "b", '<ellipse label="thing" cx="30" cy="24" rx="25" ry="9" rotation="45"/>'
    )
    along, across = (x - 30 + y - 24) / 2**0.5, (x - 30 - y + 24) / 2**0.5
    assert iou(masks_of(ellipse)[0], np.hypot(along / 25, across / 9) < 1) > 0.995


def test_shapes_that_were_made_before_exif_turned_the_image_turn_with_it(tmp_path):
    stored = [[10, 4], [40, 4], [10, 30]]
    shapes = {"bbox": [10, 4, 30, 26], "segmentation": [flat(stored)], "keypoints": [10, 4, 2]}
    data = coco(tmp_path, shapes, image={"width": 48, "height": 64})
    exif = Image.Exif()
    exif[0x0112] = 6
    Image.fromarray(texture(48, 64)).save(tmp_path / "a.png", "JPEG", exif=exif)
    expected = np.rot90(inside([np.array(stored)], *centres(48, 64)), -1)
    assert iou(masks_of(data)[0], expected) > 0.99 and keypoints_of(data) == [[[60, 10, 2]]]


POSE = [[16, 12, 2], [32, 24, 1], [0, 0, 0]]
JOINTS = ["a_left", "a_right", "b"]
SKELETON = """<skeleton label="thing"><points label="a_left" points="16,12"/>
<points label="a_right" occluded="1" points="32,24"/><points label="b" outside="1" points="5,5"/>
</skeleton>"""
WITH_A_POSE = {
    "yolo": lambda f: yolo(
        f, "0 .5 .5 .9 .9 .25 .25 2 .5 .5 1 .7 .7 0", "kpt_shape: [3, 3]\nflip_idx: [1, 0, 2]"
    ),
    "coco": lambda folder: coco(folder, {"keypoints": flat(POSE)}, keypoints=JOINTS),
    "cvat": lambda folder: cvat(folder, SKELETON),
}


@pytest.mark.parametrize("name", WITH_A_POSE)
def test_every_format_gives_its_keypoints_and_their_mirror_images(tmp_path, name):
    data = WITH_A_POSE[name](tmp_path)
    for _ in range(2):
        index = opened(data, "pose")
        assert keypoints_of(data) == [POSE] and not index.notes
        assert index.geometry.skeleton.flip_idx == (1, 0, 2)


def test_keypoints_without_flags_are_visible(tmp_path):
    expected = [[[16, 12, 2], [32, 24, 2], [0, 0, 0]]]
    assert (
        keypoints_of(yolo(tmp_path / "a", "0 .5 .5 .9 .9 .25 .25 .5 .5 0 0", "kpt_shape: [3, 2]"))
        == expected
    )
    line = line_of(keypoints=[[[16, 12], [32, 24], [0, 0]]])
    assert keypoints_of(beside(tmp_path / "b", "metadata.jsonl", line)) == expected


def test_labelmes_points_go_to_the_object_of_their_group_by_name(tmp_path):
    def point(label, group, x):
        return {"shape_type": "point", "label": label, "group_id": group, "points": [[x, 9]]}

    objects = [{"points": TRIANGLE, "group_id": 1}, {"points": SQUARE, "group_id": 2}]
    data = labelme(tmp_path, point("p10", 1, 5), *objects, point("p9", 1, 6), point("p10", 2, 7))
    assert keypoints_of(data) == [[[6, 9, 2], [5, 9, 2]], [[0, 0, 0], [7, 9, 2]]]
    assert opened(data, "pose").names == ("thing",) and not notes_of(data, "pose")


@pytest.mark.parametrize(
    ("names", "flip_idx"),
    [
        (["nose", "Left Eye", "Right Eye"], (0, 2, 1)),
        (["leftEar", "tail", "rightEar"], (2, 1, 0)),
        (["lhip", "rhip", "lip", "hip.l", "hip.r", "earL", "earR"], (1, 0, 2, 4, 3, 6, 5)),
        (["L_F_paw", "R_F_paw", "L_R_paw", "R_R_paw", "LEye", "REye"], (1, 0, 3, 2, 5, 4)),
        (["top_left", "top_right", "left_only"], ()),
        (["pt", "pt", "pt"], ()),
        (["1", "2"], ()),
    ],
)
def test_names_tell_the_mirror_images(names, flip_idx):
    assert Skeleton.of_lists([names]).flip_idx == flip_idx


def test_an_object_without_its_shape_is_noted_with_its_line(tmp_path):
    data = yolo(tmp_path / "a", f"0 {fractions(SQUARE)}\n\n0 .5 .5 .25 .5\n")
    assert notes_of(data, "segment") == [(Kind.NO_OUTLINE, 3)] and len(masks_of(data)) == 1
    assert opened(data, "segment").notes[0].path == str(data / "labels/a.txt")
    assert notes_of(data, "obb") == [(Kind.NO_ORIENTATION, 3)]
    upright = batch_of(data, "obb").oriented[0, 1]
    np.testing.assert_allclose(upright, [32, 32, 24, 16, np.pi / 2], atol=1e-4)
    rows = "0 .5 .5 .9 .9 .2 .2 2 .5 .5 1\n0 .5 .5 .2 .2\n0 .5 .5 .3 .3 .2 .2 2\n"
    notes = notes_of(yolo(tmp_path / "b", rows, "kpt_shape: [2, 3]"), "pose")
    assert notes == [(Kind.VALUE_COUNT, 3), (Kind.NO_KEYPOINTS, 2)]


@pytest.mark.parametrize(
    ("segmentation", "kind"),
    [
        ([[1, 1, 9, 9]], Kind.SHORT_POLYGON),
        ([[1, 1, 9, 9, 4]], Kind.BAD_OUTLINE),
        ([[1, 1, 9, "x", 4, 1]], Kind.BAD_OUTLINE),
        ([[1, 1, 9, 1e300, 4, 1]], Kind.BAD_OUTLINE),
        ("text", Kind.BAD_OUTLINE),
        ({"counts": [5, -3], "size": [48, 64]}, Kind.BAD_OUTLINE),
        ({"counts": [5, 10**30], "size": [48, 64]}, Kind.BAD_OUTLINE),
        ({"counts": [0, 2**29], "size": [2**14, 2**15]}, Kind.LARGE_OUTLINE),
        ([[5] * 2 * limits.OUTLINE_POINTS + [1, 1]], Kind.LARGE_OUTLINE),
    ],
)
def test_a_bad_outline_is_noted_and_the_others_stay(tmp_path, segmentation, kind):
    data = coco(tmp_path, {"segmentation": [flat(SQUARE)]}, {"segmentation": segmentation})
    notes = opened(data, "segment").notes[:2]
    assert [(n.kind, n.detail) for n in notes] == [
        (k, "annotation 1") for k in (kind, Kind.NO_OUTLINE)
    ]
    assert (masks_of(data) == [filled(SQUARE)]).all()


@pytest.mark.parametrize("values", [[1, 1, 2], [1, 1, 2, 5], [1, 1, 2, "x", 1, 2], 7])
def test_a_wrong_number_of_keypoints_is_noted(tmp_path, values):
    data = coco(tmp_path, {"keypoints": values}, {"keypoints": flat(POSE)}, keypoints=JOINTS)
    (note,) = opened(data, "pose").notes
    assert note.kind is Kind.BAD_KEYPOINTS and note.detail.endswith("annotation 0")
    assert keypoints_of(data) == [[[0, 0, 0]] * 3, POSE]


def test_too_many_keypoints_are_refused(tmp_path):
    with pytest.raises(DataError, match="1001 keypoints for an object, and the limit is 1000"):
        opened(coco(tmp_path, {"keypoints": [1, 1, 2] * 1001}), "pose")


@pytest.mark.parametrize(
    ("make", "task", "found"),
    [
        (
            lambda folder: yolo(folder, "0 .5 .5 .2 .2"),
            "segment",
            r"polygons or masks; found 1 box\)",
        ),
        (lambda folder: yolo(folder, "0 .5 .5 .2 .2"), "obb", "oriented boxes"),
        (WITH_A_POLYGON["yolo"], "pose", "needs keypoints; found 1 box, 1 with polygons"),
        (WITH_A_POSE["yolo"], "segment", "found 1 box, 1 with keypoints"),
    ],
)
def test_a_task_without_its_labels_is_refused(tmp_path, make, task, found):
    for data in (make(tmp_path), open_index(tmp_path)):
        with pytest.raises(DataError, match=found):
            opened(data, task)


@pytest.mark.parametrize(
    "polygon", [SQUARE, [SQUARE], flat(SQUARE), [flat(SQUARE)], np.array(SQUARE)]
)
def test_a_record_gives_a_polygon_in_any_usual_form(polygon):
    record = {"image": texture(64, 48), "boxes": [[44, 20, 60, 36]], "classes": [0]}
    index = from_records(iter([{**record, "polygons": [polygon]}]), ["thing"])
    assert (masks_of(index) == [filled(SQUARE)]).all()
    with pytest.raises(DataError, match="Record 0 has 1 box, and its 'polygons' need one entry"):
        from_records([{**record, "polygons": [polygon] * 2}], ["thing"])
    with pytest.raises(DataError, match="found 1 box"):
        masks_of(from_records([record], ["thing"]))


@pytest.mark.parametrize("format", ["yolo", "coco", "shards"])
def test_an_export_keeps_holes_parts_and_overlaps(tmp_path, format):
    mask, overlapping = speckles(2), [flat(SQUARE), flat(np.subtract(SQUARE, 6))]
    segmentations = [{"counts": runs_of(mask.T.ravel()), "size": [48, 64]}, overlapping]
    segmentations += [[flat(TRIANGLE), flat(SQUARE)], [[50, 30, 90, 30, 90, 41, 50, 41]]]
    data = coco(tmp_path / "a", *({"segmentation": each} for each in segmentations))
    out = export(opened(data, "segment"), tmp_path / "out", format)
    assert (masks_of(out) == masks_of(data)).all() and not notes_of(out, "segment")
    if format == "shards":
        (out / "shards.json").unlink()
        assert (masks_of(out) == masks_of(data)).all()


@pytest.mark.parametrize("format", ["yolo", "coco", "shards"])
def test_an_export_keeps_poses_and_oriented_boxes(tmp_path, format):
    out = export(opened(WITH_A_POSE["coco"](tmp_path / "a"), "pose"), tmp_path / "pose", format)
    assert keypoints_of(out) == [POSE] and opened(out, "pose").geometry.skeleton.flip_idx == (
        1,
        0,
        2,
    )
    turned = cvat(
        tmp_path / "b", '<box label="thing" xtl="9" ytl="20" xbr="50" ybr="30" rotation="20"/>'
    )
    out = export(opened(turned, "obb"), tmp_path / "obb", format)
    expected = [29.5, 33, 41, 10, np.radians(20)]
    np.testing.assert_allclose(batch_of(out, "obb").oriented[0, 0], expected, atol=2e-3)


@pytest.mark.parametrize("name", ["points", "point_offsets", "keypoints"])
def test_damaged_shapes_in_shards_are_refused_and_leave_detection_alone(tmp_path, name):
    data = WITH_A_POLYGON["coco"](tmp_path / "a")
    out = export(opened(data, "segment"), tmp_path / "out", "shards")
    arrays = dict(np.load(out / "data.shapes.npz"))
    np.savez(out / "data.shapes.npz", **{**arrays, name: arrays[name][:-1]})
    with pytest.raises(DataError, match=r"data\.shapes\.npz is damaged"):
        opened(out, "segment")
    assert_same(batch_of(out, "detect"), batch_of(data, "detect"))


def test_records_and_shards_note_an_object_that_segmentation_leaves_out(tmp_path):
    boxes = {"boxes": [[44, 20, 60, 36], [1, 1, 9, 9]], "classes": [0, 0]}
    shapes = {"polygons": [SQUARE, None], "keypoints": [None, POSE]}
    index = from_records([{"image": texture(64, 48), **boxes, **shapes}], ["thing"])
    assert notes_of(index, "pose") == [(Kind.NO_KEYPOINTS, 0)]
    for data in (index, export(opened(index, "segment"), tmp_path / "out", "shards")):
        assert notes_of(data, "segment") == [(Kind.NO_OUTLINE, 0)] and len(masks_of(data)) == 1


def test_cocos_poses_are_read_from_their_own_file(samples):
    data = samples / "coco-instances"
    index = opened(data, "pose")
    assert index.names == ("person",) and index.geometry.skeleton.flip_idx[:5] == (0, 2, 1, 4, 3)
    with pytest.raises(DataError, match=r"Give open_index\(\) the loader's config"):
        opened(open_index(data), "pose")


def test_a_manifest_gives_flip_idx_without_kpt_shape(tmp_path):
    data = beside(tmp_path, "metadata.jsonl", line_of(keypoints=[flat(POSE)]))
    write(data / "data.yaml", "names: [thing]\nflip_idx: [0, 2, 1]")
    assert opened(data, "pose").geometry.skeleton.flip_idx == (0, 2, 1)


def test_shapes_in_another_unit_than_their_box_are_noted(tmp_path):
    right = {"bbox": [44, 20, 16, 16], "segmentation": [flat(SQUARE)]}
    assert not notes_of(coco(tmp_path / "a", right), "segment", but=None)
    half = {"counts": runs_of(filled(SQUARE)[::2, ::2].T.ravel()), "size": [24, 32]}
    wrong = ({**right, "segmentation": each} for each in (half, [flat(np.divide(SQUARE, 64))]))
    (note,) = opened(coco(tmp_path / "b", right, *wrong), "segment").notes
    assert (note.kind, note.detail) == (Kind.STRAY_OUTLINE, "2 in this file, first in a.png")
    in_pixels = yolo(tmp_path / "c", "0 .5 .5 .9 .9 16 12 2", "kpt_shape: [1, 3]")
    assert notes_of(in_pixels, "pose") == [(Kind.STRAY_KEYPOINTS, 1)]


def test_a_mask_that_cvat_calls_a_crowd_is_noted(tmp_path):
    crowd = {"iscrowd": 1, "segmentation": {"counts": [5, 9], "size": [48, 64]}}
    data = coco(tmp_path, {"segmentation": [flat(SQUARE)]}, crowd, {**crowd, "attributes": {}})
    assert notes_of(data, "segment") == [(Kind.CROWD_MASK, 0)] and not notes_of(data, "detect")


def test_objects_with_one_box_and_other_shapes_are_no_repeats(tmp_path):
    twice = {"bbox": [[4, 4, 58, 40]] * 3, "category": [0] * 3}
    line = line_of(**twice, segmentation=[[flat(SQUARE)], [flat(TRIANGLE)], [flat(SQUARE)]])
    mask = '<mask label="thing" rle="{}" left="1" top="1" width="9" height="9"/>'
    poses = ({"bbox": [4, 4, 9, 9], "keypoints": [x, 5, 2]} for x in (5, 6, 5))
    for data, task in (
        (beside(tmp_path / "a", "metadata.jsonl", line), "segment"),
        (cvat(tmp_path / "b", "".join(map(mask.format, ("0, 40", "40, 41", "0, 40")))), "segment"),
        (coco(tmp_path / "c", *poses), "pose"),
    ):
        assert len(opened(data, task).box_rows) == len(open_index(data).box_rows) == 2


def test_two_ellipses_that_cross_are_no_repeats(tmp_path):
    ellipse = '<ellipse label="thing" cx="30" cy="24" rx="20" ry="9" rotation="{}"/>'
    data = cvat(tmp_path, "".join(map(ellipse.format, (30, -30, 30))))
    first, second = open_index(data).box_rows.tolist()
    assert first == second and notes_of(data, "detect") == [(Kind.REPEATED_BOX, 0)]


def test_cvats_lone_points_go_by_their_labels(tmp_path):
    box = '<box label="thing" xtl="{0}" ytl="1" xbr="60" ybr="40" group_id="{0}"/>'
    point = '<points label="{}" points="{},9" group_id="{}"/>'
    points = [("nose", 5, 1), ("tail", 6, 1), ("tail", 7, 2), ("nose", 8, 2)]
    data = cvat(tmp_path, box.format(1) + box.format(2) + "".join(point.format(*p) for p in points))
    assert keypoints_of(data) == [[[5, 9, 2], [6, 9, 2]], [[8, 9, 2], [7, 9, 2]]]


def test_a_pose_without_a_bbox_gets_the_box_around_it(tmp_path):
    batch = batch_of(coco(tmp_path, {"bbox": None, "keypoints": flat(POSE)}), "pose")
    assert batch.to_original()[0, 0].tolist() == pytest.approx([16, 12, 32, 24])


def test_parquet_may_hold_runs_as_bytes(tmp_path):
    arrow, tools = pytest.importorskip("pyarrow"), pytest.importorskip("pycocotools.mask")
    runs = tools.encode(np.asfortranarray(speckles(1), np.uint8))
    objects = {"bbox": [[0, 0, 64, 48]], "category": [0], "segmentation": [runs]}
    image = {"bytes": write(tmp_path / "a.png", texture(64, 48)).read_bytes()}
    table = arrow.Table.from_pylist([{"image": image, "objects": objects}])
    pytest.importorskip("pyarrow.parquet").write_table(table, tmp_path / "a.parquet")
    assert (masks_of(tmp_path / "a.parquet") == [speckles(1)]).all()


def test_an_export_warns_of_an_oriented_box_that_ultralytics_would_skip(tmp_path):
    data = coco(tmp_path / "a", {"segmentation": [[1, 1, 60, 20, 30, 47]]})
    with pytest.warns(match="In 1 image.* is larger than the image"):
        export(opened(data, "obb"), tmp_path / "obb")
