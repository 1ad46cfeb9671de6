"""Masks, keypoints, oriented boxes and pastes, against paint and against a slow oracle."""

import cv2
import numpy as np
import pytest
import torch

from tests.helpers import assert_same, config, joined, one_epoch, texture, write_dataset
from tests.plan import shape_oracle
from tests.plan.painted import (
    FLIP_IDX,
    JOINT_COLOURS,
    KEEP_ALL,
    SIDE,
    WARPS,
    centres,
    inside,
    iou,
    paint_of,
    painted_records,
    task_config,
    write_coco,
)
from tests.service.serving import local_batches
from yolo_data import DataError, Loader, from_records, open_index
from yolo_data.plan.labels.polygons import tightest_angle

PASTES = {"copy_paste": 0.8, "cutmix": 0.5}
PLANES = {"dataset.mask_layout": "planes"}
with_and_without_pastes = pytest.mark.parametrize("pastes", [{}, PASTES], ids=["plain", "pasted"])


def dataset(factory, records):
    return write_coco(factory.mktemp("data"), records, ["train"]), records


@pytest.fixture(scope="module")
def blobs(tmp_path_factory):
    return dataset(tmp_path_factory, painted_records(12))


@pytest.fixture(scope="module")
def rectangles(tmp_path_factory):
    return dataset(tmp_path_factory, painted_records(12, ["rectangle"]))


@pytest.fixture(scope="module")
def figures(tmp_path_factory):
    return dataset(tmp_path_factory, painted_records(12, ["blob"], with_joints=True))


def rows_of(batch, sample):
    """Return each class's row. No class occurs twice."""
    return {c: row for row, c in enumerate(batch.classes()[sample].tolist()) if c >= 0}


def pixel_box(mask):
    ys, xs = np.nonzero(np.asarray(mask))
    return np.array([xs.min(), ys.min(), xs.max() + 1, ys.max() + 1])


def lone(polygons, size=(64, 64), **more):
    """Return an index of one image, in which each entry of `polygons` is an object."""
    points = [np.vstack(each) for each in polygons]
    boxes = [[*each.min(axis=0), *each.max(axis=0)] for each in points]
    record = {"image": texture(*size), "boxes": boxes, "classes": [0] * len(boxes)}
    return from_records([{**record, "polygons": polygons, **more}], ["thing"])


def square(x0, y0, x1, y1):
    return np.array([[x0, y0], [x1, y0], [x1, y1], [x0, y1]], float)


def plain(index, task, keys=None, size=64):
    return one_epoch(index, task_config(task, size, keys), mode="test", batch_size=1)


@with_and_without_pastes
def test_masks_follow_paint(blobs, pastes):
    batch = one_epoch(blobs[0], task_config("segment", **WARPS, **KEEP_ALL, **pastes))
    scores = []
    for sample, image in enumerate(batch.images[:12]):
        paint, masks = paint_of(image), batch.masks[sample].numpy()
        assert iou(paint >= 0, masks > 0) > 0.97
        for class_id, row in rows_of(batch, sample).items():
            if (masks == row + 1).sum() > 1500:
                scores.append(iou(paint == class_id, masks == row + 1))
    assert len(scores) > 20 and min(scores) >= 0.97


@pytest.mark.parametrize(
    ("seed", "more"), [(0, {}), (1, PASTES), (2, {**PASTES, "mixup": 0.5, "mosaic_jitter": 0.5})]
)
def test_masks_boxes_and_pixels_match_the_oracle(blobs, seed, more):
    data, records = blobs
    keys = {**PLANES, "model.image_width": 200, "model.image_height": 152}
    cfg = task_config("segment", keys=keys, **WARPS, **KEEP_ALL, **more)
    batch = one_epoch(data, cfg, seed=seed)
    expected = shape_oracle.first_epoch(open_index(data), records, cfg, seed)
    for sample, (objects, picture, is_unmixed) in enumerate(expected):
        rows = rows_of(batch, sample)
        assert {each.class_id for each in objects if each.mask.sum() > 2} <= rows.keys()
        assert rows.keys() <= {
            each.class_id for each in objects if len(each.edge) or each.mask.any()
        }
        for each in (each for each in objects if each.class_id in rows):
            mask, box = (
                field[sample, rows[each.class_id]] for field in (batch.masks, batch.corners())
            )
            assert (mask.numpy() != each.mask).sum() <= 1
            if each.mask.any():
                near, far = np.split(pixel_box(each.mask), 2)
                assert (box[:2].numpy() <= near + 0.51).all() and (
                    box[2:].numpy() >= far - 0.51
                ).all()
                points = np.vstack([each.edge, near + 0.5, far - 0.5])
                assert (box[:2].numpy() >= points.min(axis=0) - 1).all()
                assert (box[2:].numpy() <= points.max(axis=0) + 1).all()
        errors = np.abs(batch.images[sample].permute(1, 2, 0).numpy() - picture).max(axis=-1)
        assert (errors[is_unmixed] > 3).sum() <= 2


def test_pasted_pixels_match_the_oracle_on_texture(tmp_path, device):
    records = painted_records(8)
    for seed, record in enumerate(records):
        record["image"] = texture(*record["image"].shape[1::-1], seed)
    data = write_coco(tmp_path, records, ["train"])
    keys = {"model.image_width": 250, "model.image_height": 256}
    cfg = task_config("detect", keys=keys, **WARPS, **KEEP_ALL, **PASTES)
    batch, without = one_epoch(data, cfg, device), task_config("detect", keys=keys, **WARPS)
    assert (batch.images != one_epoch(data, without).images).float().mean() > 0.03
    expected = shape_oracle.first_epoch(open_index(data), records, cfg, 0)
    for image, (_, picture, is_unmixed) in zip(batch.images, expected):
        errors = np.abs(image.permute(1, 2, 0).numpy() - picture).max(axis=-1)
        assert (errors[is_unmixed] > 3).mean() < 1e-3


def test_a_covered_box_encloses_what_is_left(blobs):
    batch = one_epoch(blobs[0], task_config("segment", **WARPS, **PASTES))
    gaps = [
        np.abs(batch.corners()[sample, row].numpy() - pixel_box(batch.masks[sample] == row + 1))
        for sample in range(12)
        for row in rows_of(batch, sample).values()
    ]
    assert np.mean(gaps) < 0.5 and np.max(gaps) < 6  # A sharp tip may hold no pixel's centre.


@with_and_without_pastes
def test_keypoints_follow_paint_and_match_the_oracle(figures, pastes):
    data, records = figures
    cfg = task_config("pose", **WARPS, **KEEP_ALL, **pastes)
    batch, errors = one_epoch(data, cfg), []
    expected = shape_oracle.first_epoch(open_index(data), records, cfg, 0)
    for sample, (objects, _, _) in enumerate(expected):
        rows, pixels = rows_of(batch, sample), batch.images[sample].permute(1, 2, 0).numpy()
        for each in objects:
            if each.class_id not in rows:
                assert not each.keypoints.any()
                continue
            ours = batch.keypoints[sample, rows[each.class_id]].numpy() * (SIDE, SIDE, 1)
            np.testing.assert_allclose(ours, each.keypoints, atol=2e-3)
            for x, y, visibility in ours:
                xs, ys = centres(SIDE, SIDE)
                if visibility and not pastes and min(x, y, SIDE - x, SIDE - y) > 10:
                    (colour,) = JOINT_COLOURS[(pixels[int(y), int(x)] == JOINT_COLOURS).all(axis=1)]
                    is_dot = (np.hypot(xs - x, ys - y) < 12) & (abs(pixels - colour).max(-1) < 30)
                    errors.append(np.hypot(xs[is_dot].mean() - x, ys[is_dot].mean() - y))
    assert pastes or (len(errors) > 30 and np.quantile(errors, 0.9) < 0.5 and max(errors) < 1)


@pytest.mark.parametrize(("fliplr", "flipud"), [(0, 0), (1, 0), (0, 1), (1, 1)])
def test_a_mirror_image_swaps_keypoints_and_two_flips_do_not(figures, fliplr, flipud):
    still = {"scale": 0, "translate": 0, "fliplr": fliplr, "flipud": flipud}
    batch = one_epoch(figures[0], task_config("pose", keys={"dataset.mosaic": False}, **still))
    order = FLIP_IDX if fliplr != flipud else [0, 1, 2]
    for image, keypoints in zip(batch.images, batch.keypoints[:, 0]):
        x, y = (keypoints[:, :2] * SIDE).long().T
        assert image[:, y, x].T.tolist() == JOINT_COLOURS[order].tolist()


def turn_by(angle):
    return np.array([[np.cos(angle), -np.sin(angle)], [np.sin(angle), np.cos(angle)]])


def assert_tightest(points, angle):
    least = np.prod(cv2.minAreaRect(np.float32(points))[1])
    assert np.ptp(points @ turn_by(angle), axis=0).prod() == pytest.approx(least, 1e-4, 1e-6)


def corner_gap(corners, others):
    return np.linalg.norm(corners[:, None] - others, axis=-1).min(axis=1).max()


def test_oriented_boxes_follow_paint(rectangles):
    cfg = task_config("obb", degrees=180, flipud=0.5, scale=0.3, **KEEP_ALL)
    batch, gaps = one_epoch(rectangles[0], cfg), []
    _, _, w, h, angle = batch.oriented[batch.mask()].double().T
    assert (w >= h).all() and (-np.pi / 4 <= angle).all() and (angle < 3 * np.pi / 4).all()
    assert not batch.oriented[~batch.mask()].any()
    for sample in range(12):
        for class_id, row in rows_of(batch, sample).items():
            corners = batch.oriented_corners()[sample, row].numpy()
            if corners.min() > 1 and corners.max() < SIDE - 1:
                ys, xs = np.nonzero(paint_of(batch.images[sample]) == class_id)
                painted = cv2.minAreaRect(np.float32(np.column_stack([xs, ys]) + 0.5))
                gaps.append(corner_gap(corners, cv2.boxPoints(painted)))
    assert len(gaps) > 10 and max(gaps) < 1.5


@with_and_without_pastes
def test_an_oriented_box_that_is_cut_keeps_its_direction(rectangles, pastes):
    data, records = rectangles
    cfg = task_config("obb", **WARPS, **KEEP_ALL, **pastes)
    batch, cut = one_epoch(data, cfg), 0
    expected = shape_oracle.first_epoch(open_index(data), records, cfg, 0)
    for sample, (objects, _, _) in enumerate(expected):
        for each in (each for each in objects if each.mask.sum() > 200):
            row = rows_of(batch, sample)[each.class_id]
            turn = turn_by(angle := batch.oriented[sample, row, 4].item())
            assert_tightest(each.whole, angle)
            points = np.argwhere(each.mask)[:, ::-1] + 0.5
            points = (points if pastes else np.vstack([points, each.edge])) @ turn
            corners = square(*points.min(axis=0), *points.max(axis=0)) @ turn.T
            gap = corner_gap(batch.oriented_corners()[sample, row].numpy(), corners)
            assert gap < (5 if pastes else 1)
            cut += corner_gap(each.whole, corners) > 10
    assert cut > 10


def test_the_tightest_rectangle_is_opencvs():
    rng = np.random.default_rng(0)
    for count in rng.integers(3, 60, 300):
        points = rng.normal(0, (30, 9), (count, 2)).round(count % 3)
        assert_tightest(points, tightest_angle(points))


@pytest.mark.parametrize("ratio", [1, 2, 4])
def test_any_polygon_is_filled_by_the_even_odd_rule(ratio):
    rng = np.random.default_rng(ratio)
    polygons = [
        [rng.uniform(-20, 84, (rng.integers(3, 12), 2)) for _ in range(rng.integers(1, 4))]
        for _ in range(20)
    ]
    batch = plain(lone(polygons), "segment", {**PLANES, "dataset.mask_ratio": ratio})
    x, y = (ratio * axis for axis in centres(64 // ratio, 64 // ratio))
    assert (
        batch.masks.shape == (1, 24, 64 // ratio, 64 // ratio) and batch.masks.dtype == torch.uint8
    )
    for mask, outline in zip(batch.masks[0], polygons):
        assert (mask.numpy() == inside(outline, x, y)).all()


def test_the_smaller_object_shows_and_shrinks_no_box():
    index = lone([[square(8, 8, 24, 24)], [square(8, 8, 40, 24)], [square(8, 8, 12, 12)]])
    batch = plain(index, "segment")
    assert batch.masks.dtype == torch.int16 and batch.masks[0, 9, [0, 9, 20, 30]].tolist() == [
        0,
        3,
        1,
        2,
    ]
    assert batch.corners()[0, 1].tolist() == [8, 8, 40, 24]
    assert batch.instance_masks().sum((2, 3))[0, :4].tolist() == [240, 256, 16, 0]
    assert plain(index, "segment", PLANES).masks.sum((2, 3))[0, :4].tolist() == [256, 512, 16, 0]


def test_a_box_takes_nothing_from_a_bridge_or_from_the_way_round_a_corner():
    bridged = np.vstack([square(10, 10, 20, 20), [[10, 10]], square(70, 50, 80, 60), [[70, 50]]])
    hook = [[50, 30], [80, 30], [80, 80], [30, 80], [30, 70], [70, 70], [70, 40], [50, 40]]
    over_a_corner = square(-9, -9, 5, 7)
    batch = plain(lone([[bridged], [np.array(hook)], [over_a_corner]]), "segment")
    expected = [[10, 10, 20, 20], [50, 30, 64, 40], [0, 0, 5, 7]]
    np.testing.assert_allclose(batch.corners()[0, :3], expected, atol=1e-4)


def test_shapes_survive_a_horizon(blobs):
    cfg = task_config("segment", perspective=0.01, degrees=180, **KEEP_ALL, **PASTES)
    batch = one_epoch(blobs[0], cfg)
    assert batch.labels.isfinite().all() and batch.labels[..., 1:].max() <= 1
    paint = np.stack([paint_of(image) >= 0 for image in batch.images])
    assert iou(paint, batch.masks.numpy() > 0) > 0.95


def test_rows_that_are_cut_or_hidden_take_their_shapes_with_them(blobs):
    keys = {"dataset.max_bbox_per_scale": 2}
    with pytest.warns(match="max_bbox"):
        few = one_epoch(blobs[0], task_config("segment", keys=keys, cutout=0.5, **PASTES))
    every = one_epoch(blobs[0], task_config("segment", **PASTES))
    assert few.masks.max() == 2
    for sample in range(12):
        for class_id, row in rows_of(few, sample).items():
            theirs = every.masks[sample] == rows_of(every, sample)[class_id] + 1
            assert torch.equal(few.masks[sample] == row + 1, theirs)


def test_an_object_with_too_little_left_is_dropped(blobs):
    keys = {**PLANES, "dataset.mosaic": False}
    still = {"scale": 0, "translate": 0, "min_box_side": 0, "max_box_aspect": 1e9}
    whole, some, strict = (
        one_epoch(blobs[0], task_config("segment", keys=keys, **still, **more))
        for more in ({}, *({"cutmix": 1, "min_box_visible": share} for share in (0, 0.6)))
    )
    verdicts = []
    for sample in range(12):
        for class_id, row in rows_of(whole, sample).items():
            left = rows_of(some, sample).get(class_id)
            area = 0 if left is None else some.masks[sample, left].sum()
            verdicts.append(bool(area / whole.masks[sample, row].sum() > 0.6))
            assert (class_id in rows_of(strict, sample)) == verdicts[-1]
    assert 2 < sum(verdicts) < 22


@pytest.mark.parametrize("task", ["detect", "segment", "pose", "obb"])
def test_a_task_changes_no_pixel_and_a_paste_no_other_sample(blobs, task):
    usual = one_epoch(blobs[0], task_config("detect", **WARPS))
    plain_batch = one_epoch(blobs[0], task_config(task, **WARPS))
    pasted = one_epoch(blobs[0], task_config(task, **WARPS, copy_paste=0.3, cutmix=0.2))
    assert torch.equal(plain_batch.images, usual.images)
    is_same = (pasted.images == usual.images).flatten(1).all(1)
    assert 2 < is_same.sum() < 11
    assert all(torch.equal(a[is_same], b[is_same]) for a, b in zip(pasted, plain_batch))


def test_without_polygons_copy_paste_takes_rectangles(tmp_path):
    data, still = write_dataset(tmp_path, 8), {"scale": 0, "translate": 0, "fliplr": 0}
    usual, pasted = (
        one_epoch(data, config(keys={"dataset.mosaic": False}, copy_paste=chance, **still))
        for chance in (0, 1)
    )
    x, y = centres(64, 64)
    for sample, leader in enumerate(pasted.indices):
        foreign = pasted.mask()[sample] & (pasted.classes()[sample] != leader)
        boxes = [square(*box) for box in pasted.corners()[sample, foreign].tolist()]
        is_changed = (usual.images[sample] != pasted.images[sample]).any(0).numpy()
        assert is_changed.any() and not (is_changed & ~inside(boxes, x, y)).any()


def test_close_mosaic_ends_the_pastes(blobs):
    keys = {"training.epochs": 2}
    batches = []
    for pastes in ({}, PASTES):
        cfg = task_config("segment", 64, keys, close_mosaic=1, **pastes)
        with Loader(blobs[0], cfg, device="cpu") as loader:
            loader.set_epoch(1)
            batches.append(next(iter(loader)))
    assert_same(*batches)


def test_flips_need_a_sound_flip_idx():
    index = lone([[square(8, 8, 40, 40)]], keypoints=[[[9, 9], [20, 9], [30, 30]]])
    with pytest.raises(DataError, match=r"Add flip_idx .* or set dataset.train.fliplr"):
        Loader(index, task_config("pose"))
    with pytest.raises(DataError, match="each whole number from 0 to 2 once"):
        Loader(index, task_config("pose", keys={"dataset.flip_idx": [0, 0, 1]}))
    for cfg in (
        task_config("pose", fliplr=0),
        task_config("pose", keys={"dataset.flip_idx": FLIP_IDX}),
    ):
        assert one_epoch(index, cfg).keypoints.shape == (4, 24, 3, 3)


def test_a_mask_ratio_must_divide_the_output(blobs):
    with pytest.raises(DataError, match="mask_ratio is 3, and must divide"):
        Loader(blobs[0], task_config("segment", keys={"dataset.mask_ratio": 3}))


def test_a_pasted_object_keeps_the_keypoints_on_its_edge():
    corners = square(10.3, 20.2, 50.1, 40.4)
    record = {"image": texture(64, 64), "boxes": [corners[::2].ravel()], "keypoints": [corners]}
    index = from_records([{**record, "classes": [n]} for n in range(8)], list("abcdefgh"))
    still = {"scale": 0.2, "translate": 0, "fliplr": 0, "copy_paste": 1}
    batch = one_epoch(index, task_config("pose", 64, {"dataset.mosaic": False}, **still))
    is_pasted = batch.mask() & (batch.classes() != batch.indices[:, None])
    assert is_pasted.sum() == 8 and batch.keypoints[is_pasted][..., 2].all()


@pytest.mark.parametrize("mosaic", [True, False])
def test_mirror_images_are_pasted_beside_the_objects_and_labelled(blobs, mosaic):
    def epoch(share, **train):
        keys = {"dataset.mosaic": mosaic, "dataset.mask_layout": "planes"}
        pastes = {"copy_paste": share, "copy_paste_mode": "mirror"}
        cfg = task_config("segment", keys=keys, **KEEP_ALL, **pastes, **train)
        return joined(local_batches(blobs[0], cfg, 3))

    for cutmix in (0, 0.5):
        batch = epoch(1, **WARPS, cutmix=cutmix)
        for image, masks, classes in zip(batch.images, batch.masks, batch.classes()):
            paint = paint_of(image)
            for class_id in set(classes.tolist()) - {-1}:
                labelled = masks[classes == class_id].any(0).numpy() > 0
                assert labelled.sum() < 1500 or iou(paint == class_id, labelled) > 0.95
    usual, half, full = (epoch(share, scale=0, translate=0) for share in (0, 0.5, 1))
    is_pasted = (full.images != usual.images).any(1, keepdim=True)
    assert ((full.images.int() - usual.images.flip(3)).abs() * is_pasted).max() <= 1
    added = [(batch.mask().sum() - usual.mask().sum()).item() for batch in (half, full)]
    # A lone image's two objects lie in each other's mirror image.
    assert 0.3 < added[0] / added[1] < 0.7 if mosaic else added == [0, 0]
