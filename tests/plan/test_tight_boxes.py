"""A box encloses what is left of its outline, wherever a recipe slants or tiles."""

import json

import cv2
import numpy as np
import pytest

from tests.helpers import assert_same, config, one_epoch, write
from yolo_data import DataError, Dataset, Loader, from_records, mix, open_index

SIDE = 120
PLAIN = {"dataset.mosaic": False, "dataset.color": False, "dataset.fill": 0}
LOOSE = {"dataset.tight_boxes": False}
ROD = np.array([[22, 12], [108, 98], [98, 108], [12, 22]], float)


def painted(polygons, side=SIDE, scale=8):
    """Return which of `scale` x `scale` points in each pixel lie in any of the polygons."""
    mask = np.zeros((side * scale, side * scale), np.uint8)
    for polygon in polygons:
        cv2.fillPoly(mask, [np.round((polygon * scale - 0.5) * 16).astype(np.int32)], 255, shift=4)
    return mask


def picture(polygons):
    grey = cv2.resize(painted(polygons), (SIDE, SIDE), interpolation=cv2.INTER_AREA)
    return np.dstack([grey] * 3)


def write_rods(folder, count=6, more_rows=""):
    for number in range(count):
        write(folder / f"images/{number}.png", picture([ROD]))
        row = f"0 {' '.join(map(str, ROD.ravel() / SIDE))}\n"
        write(folder / f"labels/{number}.txt", row + more_rows)
    return folder


def write_coco_rods(folder, **changes):
    annotation = {"category_id": 1, "bbox": [12, 12, 96, 96], "keypoints": [60, 60, 2]}
    annotation.update({"segmentation": [ROD.ravel().tolist()], **changes})
    content = {"images": [], "annotations": []}
    content["categories"] = [{"id": 1, "name": "rod", "keypoints": ["middle"]}]
    for number in range(6):
        write(folder / f"{number}.png", picture([ROD]))
        content["images"].append({"id": number, "file_name": f"{number}.png"})
        content["annotations"].append({"id": number, "image_id": number, **annotation})
    write(folder / "labels.json", json.dumps(content))
    return folder


def extent(mask):
    rows, columns = np.nonzero(mask)
    return np.array([columns.min(), rows.min(), columns.max() + 1, rows.max() + 1])


def assert_tight(batch):
    shown = batch.mask()[:, 0].numpy()
    assert shown.sum() >= len(shown) / 3
    for image, box in zip(batch.images[:, 0].numpy()[shown], batch.corners()[:, 0].numpy()[shown]):
        np.testing.assert_allclose(box, extent(image > 60), atol=2.5)


@pytest.mark.parametrize("task", ["detect", "pose"])
@pytest.mark.parametrize("warp", [{"degrees": 45}, {"shear": 30}, {"perspective": 0.004}])
def test_a_slanted_box_encloses_the_pixels_of_its_object(tmp_path, task, warp):
    cfg = config(SIDE, {**PLAIN, "dataset.task": task}, translate=0.3, scale=0.2, **warp)
    assert_tight(one_epoch(write_coco_rods(tmp_path), cfg))


def test_an_index_and_a_dataset_get_tight_boxes_too(tmp_path):
    data, cfg = write_rods(tmp_path), config(SIDE, PLAIN, degrees=45)
    assert_same(one_epoch(open_index(data), cfg), one_epoch(data, cfg))
    image, labels, *_ = Dataset(data, cfg, "train")[0]
    centre, half = labels[0, 1:3].numpy() * SIDE, labels[0, 3:].numpy() * SIDE / 2
    np.testing.assert_allclose(
        [*centre - half, *centre + half], extent(image[0].numpy() > 60), atol=2.5
    )


@pytest.mark.parametrize("pastes", [{}, {"cutmix": 0.5}])
def test_objects_without_an_outline_keep_their_rows_and_their_order(tmp_path, pastes):
    data = write_rods(tmp_path, more_rows="1 0.7 0.3 0.2 0.2\n")
    tight, loose = (one_epoch(data, config(64, keys, degrees=30, **pastes)) for keys in ({}, LOOSE))
    assert tight.labels[tight.classes() == 1].equal(loose.labels[loose.classes() == 1])
    assert not tight.labels.equal(loose.labels) and tight.images.equal(loose.images)


def test_the_key_restores_the_box_around_the_turned_box(tmp_path):
    boxes = write_coco_rods(tmp_path / "boxes", segmentation=[])
    loose = one_epoch(write_coco_rods(tmp_path / "rods"), config(64, LOOSE, degrees=45))
    assert_same(loose, one_epoch(boxes, config(64, degrees=45)))


@pytest.mark.parametrize("outline", [ROD / SIDE, ROD / 2])
def test_an_outline_that_does_not_fill_its_box_has_no_say(tmp_path, outline):
    data = write_coco_rods(tmp_path, segmentation=[outline.ravel().tolist()])
    for keys in ({"dataset.train.degrees": 45}, {"dataset.tile_size": 64}):
        assert_same(
            one_epoch(data, config(64, keys)), one_epoch(data, config(64, {**keys, **LOOSE}))
        )


def test_the_default_recipe_reads_no_outline(tmp_path):
    with Loader(write_rods(tmp_path), config(), device="cpu") as loader:
        assert loader.index.geometry is None and "tight_boxes" not in loader.state_dict()["run"]


def random_outline(rng, kind):
    def star(centre, radius):
        angles = np.sort(rng.uniform(0, 2 * np.pi, 9))
        rays = rng.uniform(0.4, 1, (9, 1)) * np.column_stack([np.cos(angles), np.sin(angles)])
        return centre + radius * rays

    if kind == "star":
        return [star(60, 58)]
    first, second = star(20, 18), star(100, 18)
    if kind == "parts":
        return [first, second]
    if kind == "bridged":
        return [np.vstack([first, first[:1], second, second[:1]])]
    outer = np.array([[3, 5], [117, 2], [116, 118], [4, 115], [3, 5]], float)
    hole = np.array([[20, 20], [21, 101], [100, 99], [101, 21], [20, 20]], float)
    return [np.vstack([outer, hole])]


@pytest.mark.parametrize("kind", ["star", "parts", "bridged", "ring"])
def test_a_tile_has_the_box_around_the_pixels_that_it_shows(kind):
    rng = np.random.default_rng(0)
    for _ in range(1 if kind == "ring" else 6):
        polygons = random_outline(rng, kind)
        corners = [*np.vstack(polygons).min(axis=0), *np.vstack(polygons).max(axis=0)]
        record = {"image": picture([]), "boxes": [corners], "classes": [0], "polygons": [polygons]}
        tiles = from_records([record], ["a"], verbose=False).tiles(32, overlap=0.3)
        parts = [polygons[0][:9], polygons[0][10:19]] if kind == "bridged" else polygons
        mask = painted(parts)
        for tile in range(len(tiles)):
            x0, y0, x1, y1 = 8 * np.array(tiles.window(tile).rectangle)
            shown, boxes = mask[y0:y1, x0:x1], tiles.boxes(tile)[:, 1:] * 32
            if not shown.any():
                assert not len(boxes)
            elif (shown > 0).sum() > 200:
                ((cx, cy, w, h),) = boxes
                box = [cx - w / 2, cy - h / 2, cx + w / 2, cy + h / 2]
                np.testing.assert_allclose(box, extent(shown) / 8, atol=1)


def test_a_tiles_share_is_that_of_the_outlines_area():
    triangle = [[40, 10], [80, 10], [80, 50]]
    record = {"image": picture([]), "boxes": [[40, 10, 80, 50]], "classes": [0]}
    index = from_records([{**record, "polygons": [triangle]}], ["a"], verbose=False)
    shares = index.tiles(60, overlap=0).tiling.box_shares
    np.testing.assert_allclose(shares, [0.25, 0.75], atol=0.002)


@pytest.mark.parametrize("task", ["detect", "pose", "segment", "obb"])
def test_tiles_that_the_object_never_enters_are_empty(tmp_path, task):
    data = write_coco_rods(tmp_path)
    keys = {**PLAIN, "dataset.task": task, "dataset.tile_size": 40, "dataset.tile_overlap": 0}
    batch = one_epoch(data, config(40, keys), mode="test")
    assert batch.mask().any(dim=1).equal(batch.images.flatten(1).max(dim=1).values > 60)
    assert_tight(batch)
    assert_tight(one_epoch(data, config(40, keys, scale=0.1)))
    assert len(open_index(data, "train", {**keys, **LOOSE}).box_rows) == 6 * 9


def test_tiles_are_the_same_however_they_are_asked_for(tmp_path):
    data = write_rods(tmp_path)
    keys = {"dataset.tile_size": 40, "dataset.tile_overlap": 0, "dataset.tile_empty_share": 0.1}
    by_hand = open_index(data).tiles(40, overlap=0, empty_share=0.1)
    assert by_hand.fingerprint == open_index(data, "train", keys).fingerprint
    assert (np.diff(by_hand.box_offsets) == 0).mean() <= 0.1

    tight, loose = (open_index(data, "train", cfg).tiles(40, overlap=0) for cfg in ({}, LOOSE))
    assert open_index(tight, "train", LOOSE).fingerprint == loose.fingerprint != tight.fingerprint
    assert open_index(loose).fingerprint == tight.fingerprint
    assert len(open_index(mix([tight, loose])).box_rows) == 2 * len(tight.box_rows)


@pytest.mark.parametrize("keys", [{"dataset.train.degrees": 45}, {"dataset.tile_size": 64}])
def test_a_state_with_loose_boxes_is_refused_only_where_they_differ(tmp_path, keys):
    def resume(data, cfg):
        with Loader(data, config(64, {**keys, **LOOSE}), device="cpu") as earlier:
            state = earlier.state_dict()
        assert "tight_boxes" not in state["run"]  # As release 0.3.0 wrote it.
        with Loader(data, config(64, {**keys, **cfg}), device="cpu") as loader:
            loader.load_state_dict(state)

    rods = write_coco_rods(tmp_path / "rods")
    with pytest.raises(DataError, match=r"set dataset\.tight_boxes to false"):
        resume(rods, {})
    resume(rods, LOOSE)
    resume(write_coco_rods(tmp_path / "boxes", segmentation=[]), {})
    square = [12, 12, 108, 12, 108, 108, 12, 108]
    resume(write_coco_rods(tmp_path / "squares", segmentation=[square]), {})
