"""Tiles of large images: their windows, labels, pixels and order, and the way back."""

import json
import pickle
import weakref
from collections import Counter

import numpy as np
import pytest
import torch
from PIL import Image, ImageOps

from tests.helpers import assert_same, config, joined, one_epoch, texture, write
from tests.plan.painted import KEEP_ALL, iou, paint_of, painted_records, task_config, write_coco
from tests.service.serving import assert_same_batches, local_batches, serving
from yolo_data import DataError, Dataset, DataWarning, Loader, from_records, mix, open_index
from yolo_data.cli import main
from yolo_data.detect import Evaluator
from yolo_data.export import export
from yolo_data.pixels.decoder import HostDecoder
from yolo_data.pixels.file_reader import FileReader

TILED = {"dataset.tile_size": 64, "dataset.tile_overlap": 0.25}


def random_corners(rng, wh, count, sides):
    sizes = np.minimum(rng.uniform(*sides, (count, 2)), wh)
    near = rng.uniform(size=(count, 2)) * (wh - sizes)
    return np.hstack([near, near + sizes])


def write_aerial(folder, sizes, count=12, sides=(6, 16), suffix=".png", **options):
    """Return each image's true corners. An object's class is its number, from 0 to 2."""
    rng, truth = np.random.default_rng(1), []
    for number, wh in enumerate(sizes):
        write(folder / "labels" / f"{number:02}.txt", "")
        (folder / "images").mkdir(exist_ok=True)
        file = folder / "images" / f"{number:02}{suffix}"
        Image.fromarray(texture(*wh, number)).save(file, **options)
        wh = np.array(ImageOps.exif_transpose(Image.open(file)).size)
        truth.append(random_corners(rng, wh, count, sides))
        near, far = np.hsplit(truth[-1] / np.tile(wh, 2), 2)
        rows = np.hstack([(near + far) / 2, far - near])
        lines = (f"{n % 3} {' '.join(map(str, row))}\n" for n, row in enumerate(rows))
        write(folder / "labels" / f"{number:02}.txt", "".join(lines))
    return truth


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    folder = tmp_path_factory.mktemp("aerial")
    write_aerial(folder, [(200 + 9 * n, 150 + 5 * n) for n in range(7)] + [(50, 40)])
    return folder


@pytest.fixture
def decodes(monkeypatch):
    """The paths of the large images that are decoded, and how many were held at each time."""
    found, alive, whole = [], [], HostDecoder.decode_full_size

    def spied(self, image_id, data):
        image = whole(self, image_id, data)
        owner = image.pixels
        while isinstance(owner.base, np.ndarray):
            owner = owner.base
        alive.append(weakref.ref(owner))
        found.append((self.index.path(image_id), sum(each() is not None for each in alive)))
        return image

    monkeypatch.setattr(HostDecoder, "decode_full_size", spied)
    return found


def corners_of(index, i):
    x0, y0, x1, y1 = index.window(i).rectangle
    centres, sides = np.hsplit(index.boxes(i)[:, 1:] * ([x1 - x0, y1 - y0] * 2), 2)
    return np.hstack([centres - sides / 2, centres + sides / 2]) + np.array([x0, y0] * 2)


@pytest.mark.parametrize("seed", range(12))
def test_windows_and_labels_match_a_plain_loop(seed):
    rng = np.random.default_rng(seed)
    size, overlap = int(rng.integers(32, 90)), [0, 0.2, 0.33, 0.5][seed % 4]
    sizes = [*rng.integers(20, 300, (3, 2)), np.array([size, 2 * size])]
    truth = [random_corners(rng, wh, 15, (1, 120)) for wh in sizes]
    records = [
        {"image": texture(*wh.tolist()), "boxes": boxes, "classes": np.arange(15)}
        for wh, boxes in zip(sizes, truth)
    ]
    index, expected = from_records(records, list("abcdefghijklmno")).tiles(size, overlap), []
    for number, (width, height) in enumerate(sizes):
        step = int(size * (1 - overlap) + 1e-9)
        xs, ys = ([*range(0, side - size, step), max(side - size, 0)] for side in (width, height))
        expected += [
            (number, (x, y, min(x + size, width), min(y + size, height))) for y in ys for x in xs
        ]
    assert list(map(index.window, range(len(index)))) == expected
    for i, (number, rectangle) in enumerate(expected):
        clipped = truth[number].clip(rectangle[:2] * 2, rectangle[2:] * 2)
        clipped = clipped[(clipped[:, 2:] - clipped[:, :2] > 0.01).all(axis=1)]
        np.testing.assert_allclose(corners_of(index, i), clipped, atol=1e-3)


@pytest.mark.parametrize("orientation", range(1, 9))
def test_small_objects_arrive_whole_on_their_own_pixels(tmp_path, orientation):
    exif = Image.Exif()
    exif[274] = orientation
    (truth,) = write_aerial(tmp_path, [(230, 150)], 40, suffix=".jpg", exif=exif)
    upright = np.asarray(ImageOps.exif_transpose(Image.open(tmp_path / "images/00.jpg")))
    index = open_index(tmp_path).tiles(64, 0.25)
    batch, found = one_epoch(index, config(), mode="test", batch_size=len(index)), []
    for i, (image, corners) in enumerate(zip(batch.images, batch.to_original())):
        _, (x0, y0, x1, y1) = index.window(i)
        assert np.abs(image.permute(1, 2, 0).numpy() - 1.0 * upright[y0:y1, x0:x1]).max() <= 1
        found += (corners[batch.mask()[i]] + torch.tensor([x0, y0, x0, y0])).tolist()
    assert np.abs(truth[:, None] - np.array(found)).max(axis=2).min(axis=1).max() < 0.01


def test_augmented_tiles_are_what_the_same_crops_give_as_files(data, device):
    index = open_index(data).tiles(64, 0.25).select(images=[0, 5, 9, 30, 31, 44, 60, -1])
    records = []
    for i in range(len(index)):
        crop = Image.open(index.path(i)).crop(index.window(i).rectangle)
        boxes = corners_of(index, i) - index.window(i).rectangle[:2] * 2
        records.append({"image": crop, "boxes": boxes, "classes": index.boxes(i)[:, 0]})
    # Test mode keeps the order, which differs for tiles in train mode.
    cfg = config(48, {"dataset.test.data_aug": True}, degrees=20, mixup=0.5, **KEEP_ALL)
    tiles, files = (
        one_epoch(source, cfg, device, mode="test")
        for source in (index, from_records(records, index.names))
    )
    assert torch.equal(tiles.images, files.images) and tiles.mask().sum() > 10
    torch.testing.assert_close(tiles.labels, files.labels, atol=1e-5, rtol=0)


@pytest.mark.parametrize("task", ["segment", "obb", "pose"])
def test_shapes_lie_on_their_paint_in_every_tile(tmp_path, task):
    records = painted_records(3, ["rectangle"] if task == "obb" else ["blob", "ring", "parts"])
    index = open_index(write_coco(tmp_path, records), "val").tiles(96, 0.3)
    cfg = task_config(task, 96, {"dataset.mask_layout": "planes"})
    batch = one_epoch(index, cfg, mode="test", batch_size=len(index))
    assert batch.mask().sum() >= len(index)
    for i, row in batch.mask().nonzero().tolist():
        class_id, (parent, (x0, y0, x1, y1)) = batch.classes()[i, row].item(), index.window(i)
        paint = paint_of(batch.images[i]) == class_id
        if task == "segment":
            assert iou(batch.masks[i, row].numpy() > 0, paint) == 1 or not paint.any()
        elif task == "obb":
            (dx, dy), angle = (
                np.diff(records[parent]["polygons"][class_id % 2][0][:2], axis=0)[0],
                batch.oriented[i, row, 4].item(),
            )
            assert abs(np.sin(2 * (angle - np.arctan2(dy, dx)))) < 1e-3
        else:
            points = records[parent]["keypoints"][class_id % 2] - [x0, y0, 0]
            is_inside = ((points[:, :2] >= 0) & (points[:, :2] <= [x1 - x0, y1 - y0])).all(axis=1)
            actual = batch.keypoints_to_original()[i, row]
            np.testing.assert_allclose(actual, points * is_inside[:, None], atol=1e-3)


@pytest.mark.parametrize("task", ["detect", "obb"])
def test_the_filter_counts_what_a_tile_cuts_off_but_keeps_huge_objects(task):
    boxes = [[60, 5, 110, 30], [0, 0, 640, 64]]  # The first has 8% in the first tile.
    polygons = [[[x0, y0], [x1, y0], [x1, y1], [x0, y1]] for x0, y0, x1, y1 in boxes]
    record = {"image": texture(640, 64), "boxes": boxes, "classes": [0, 1], "polygons": polygons}
    index = from_records([record], ["a", "b"]).tiles(64, 0)
    keys = {"dataset.mosaic": False, "dataset.task": task}
    batch = one_epoch(index, config(64, keys, scale=0, translate=0, min_box_visible=0.2))
    found = {i: ids[ids >= 0].tolist() for i, ids in zip(batch.indices.tolist(), batch.classes())}
    assert len(index.boxes(0)) == 2
    assert found == {i: [0, 1] if i == 1 else [1] for i in range(10)}


@pytest.mark.parametrize("mosaic", [True, False])
@pytest.mark.parametrize("block_size", [8, 64])
def test_each_image_is_decoded_once_and_few_are_held(tmp_path, decodes, mosaic, block_size):
    write_aerial(tmp_path, [(256, 200)] * 24)
    cfg = config(32, {**TILED, "dataset.mosaic": mosaic}, block_size=block_size)
    with Loader(tmp_path, cfg, device="cpu", batch_size=8, num_workers=3) as loader:
        index, stages = loader.index, loader._stages
        loader._lookahead._new_producer.keywords["stop"] = len(loader)  # No work on a next epoch.
        batches = list(loader)
    assert sorted(joined(batches).indices.tolist()) == list(range(len(index))) and len(index) == 480
    assert Counter(path for path, _ in decodes) == Counter(index.whole.paths())
    assert max(held for _, held in decodes) <= 10 and stages.clock.decoded["host"] == 480
    if block_size == 64:
        images = [{index.window(i).image for i in batch.indices.tolist()} for batch in batches]
        assert np.mean(list(map(len, images))) > 3


def test_of_an_image_with_few_tiles_only_those_are_held(tmp_path, decodes):
    write_aerial(tmp_path, [(300, 300)] * 16, count=1)
    cfg = config(64, {**TILED, "dataset.tile_empty_share": 0})
    assert len(one_epoch(tmp_path, cfg, num_workers=1).indices) >= 16
    assert max(held for _, held in decodes) == 1


def test_tiles_do_not_depend_on_threads_caches_ranks_or_a_resume(data, decodes, monkeypatch):
    def recipe(cache=False):
        return config(64, TILED, block_size=32, cache_data=cache)

    expected = local_batches(data, recipe(), epochs=2, num_workers=1)
    for cache in ("ram", "disk", "disk"):
        decodes.clear()
        assert_same_batches(local_batches(data, recipe(cache), 2, num_workers=4), expected)
    assert not decodes
    with Loader(data, recipe(), device="cpu") as loader:
        state, steps = {**loader.state_dict(), "step": 11}, len(loader)
        loader.load_state_dict(json.loads(json.dumps(state)))
        assert_same_batches(pickle.loads(pickle.dumps(loader)), expected[11:steps])
    halves = [one_epoch(data, recipe(), rank=rank, world_size=2) for rank in range(2)]
    assert_same(joined(halves), joined(expected), 4 * steps)
    other = config(64, {**TILED, "dataset.tile_overlap": 0.26}, block_size=32)
    with Loader(data, other) as loader, pytest.raises(DataError, match="tiles was"):
        loader.load_state_dict(state)


def test_slow_storage_is_asked_for_each_file_once(data, monkeypatch):
    fsspec = pytest.importorskip("fsspec")
    for file in data.rglob("*.*"):
        fsspec.filesystem("memory").pipe(f"/tiles/{file.relative_to(data)}", file.read_bytes())
    cfg, asked = config(64, TILED, block_size=32), []
    index = open_index("memory://tiles", "train", cfg)
    fetch = type(FileReader(index).images).fetch
    monkeypatch.setattr(
        "yolo_data.index.image_bytes.ImageBytes.fetch",
        lambda self, ids, *more: asked.extend(map(index.path, ids)) or fetch(self, ids, *more),
    )
    with Loader(index, cfg, device="cpu") as loader:
        loader._lookahead._new_producer.keywords["stop"] = len(loader)
        batch = joined(loader)
    assert (
        sorted(set(asked)) == index.whole.paths() and len(asked) <= 9
    )  # The last batch is filled.
    assert_same(batch, one_epoch(data, cfg))


def test_the_service_and_a_dataset_give_the_same_tiles(data):
    pytest.importorskip("pyarrow.flight")
    from yolo_data.service import RemoteLoader

    cfg = config(64, TILED, block_size=32)
    with serving(data, cfg) as address, RemoteLoader(address, device="cpu") as loader:
        assert_same_batches(loader, local_batches(data, cfg))
    dataset = Dataset(data, cfg, "test")
    expected = one_epoch(data, cfg, mode="test").images[7]
    assert torch.equal(dataset[7][0], expected)
    assert np.array_equal(dataset.get_image(7), expected.permute(1, 2, 0))


def test_a_damaged_image_is_one_failure(tmp_path):
    write_aerial(tmp_path, [(300, 300)] * 4, suffix=".jpg")
    file = tmp_path / "images/00.jpg"
    file.write_bytes(file.read_bytes()[:5000])
    with pytest.warns(DataWarning, match=r"00\.jpg cannot be decoded") as caught:
        batch = one_epoch(tmp_path, config(64, TILED), mode="test")
    assert len([each for each in caught if "decoded" in str(each.message)]) == 1
    assert (batch.images[:36] == 114).all() and not batch.mask()[:36].any() and batch.mask().any()


def test_select_split_and_mix_keep_tiles_with_their_images(data):
    whole = open_index(data).select({"0": "car", "1": "bus", "2": "van"})
    tiles = whole.tiles(64)

    def described(index):
        return [
            (index.path(i), index.window(i)[1], index.boxes(i).tolist()) for i in range(len(index))
        ]

    for choose in (
        lambda index: index.split(0.4, seed=1)[1],
        lambda index: index.select(fraction=0.5),
        lambda index: index.select(["van", "car"]),
        lambda index: mix([index.select(["bus"]), index]),
    ):
        assert described(choose(tiles)) == described(choose(whole).tiles(64))
    val = tiles.split(0.4, seed=1)[1]
    assert all(whole.path(val.window(i).image) == val.path(i) for i in range(len(val)))
    both = mix([whole, tiles])
    assert both.window(2) == (2, (0, 0, 218, 160)) and both.window(8) == (8, (0, 0, 64, 64))
    parts = (one_epoch(each, config(), mode="test", batch_size=1).images for each in (whole, tiles))
    assert torch.equal(
        one_epoch(both, config(), mode="test", batch_size=1).images, torch.cat([*parts])
    )


@pytest.mark.parametrize("share", [0, 0.1, 0.2, 0.99])
def test_the_share_of_empty_tiles_is_chosen_for_training_alone(data, share):
    cfg = {**TILED, "dataset.tile_empty_share": share, "dataset.classes": ["0"]}
    train, val = (np.diff(open_index(data, name, cfg).box_offsets) for name in ("train", "test"))
    full, empty = (val > 0).sum(), (val == 0).sum()
    assert empty > full / 2 and (train > 0).sum() == full
    assert (train == 0).sum() == min(int(full * share / (1 - share)), empty)


def true_detections(batch, rng=None):
    scores = (
        torch.ones(batch.labels.shape[:2])
        if rng is None
        else torch.from_numpy(rng.uniform(0.3, 1, batch.labels.shape[:2])).float()
    )
    columns = [batch.corners(), scores[..., None], batch.classes()[..., None].float()]
    return torch.cat(columns, -1), batch.mask().sum(1)


@pytest.mark.parametrize(("overlap", "sides"), [(0.25, (4, 16)), (0.5, (4, 150)), (0.2, (8, 150))])
def test_true_boxes_merge_into_the_truth(tmp_path, overlap, sides):
    pytest.importorskip("pycocotools")
    count = 330 if sides[1] == 16 else 25  # More of a class than COCO's limit for an image.
    truth = write_aerial(tmp_path, [(500, 300), (130, 260)], count, sides)
    cfg = config(96, {**TILED, "dataset.tile_overlap": overlap})
    evaluator = Evaluator(tmp_path, cfg)
    # Large boxes of a class lie almost on each other here, and only equal scores tell them apart.
    rng = np.random.default_rng(0) if sides[1] == 16 else None
    first, *others = local_batches(tmp_path, cfg, mode="test")
    evaluator.add(first, true_detections(first, rng))
    with pytest.raises(DataError, match="still lacks some tiles"):
        evaluator.coco_scores()
    for batch in others:
        evaluator.add(batch, true_detections(batch, rng))
    for expected, rows in zip(truth, evaluator.detections().values()):
        assert len(rows) == count
        assert np.abs(expected[:, None] - rows[:, :4]).max(axis=2).min(axis=1).max() < 0.02
    scores = evaluator.coco_scores()
    assert (scores.map, scores.image_count) == (pytest.approx(1), 2)


@pytest.mark.parametrize("overlap", [0, 0.2])
def test_noisy_detections_are_merged_once(overlap):
    boxes = [[x, y, x + 44, y + 30] for x in range(7, 280, 57) for y in range(9, 200, 47)]
    record = {"image": texture(300, 240), "boxes": boxes, "classes": [0] * len(boxes)}
    index, rng = from_records([record], ["a"]).tiles(100, overlap), np.random.default_rng(0)
    evaluator = Evaluator(index, config(100))
    for batch in local_batches(index, config(100), mode="test"):
        rows, counts = true_detections(batch, rng)
        rows[..., :4] += torch.from_numpy(rng.uniform(-0.4, 0.4, rows[..., :4].shape)).float()
        evaluator.add(batch, (rows, counts))
    (rows,) = evaluator.detections().values()
    assert len(rows) == len(boxes)
    assert np.abs(np.array(boxes)[:, None] - rows[:, :4]).max(axis=2).min(axis=1).max() <= 0.41


@pytest.mark.parametrize(("task", "kind"), [("segment", "segm"), ("pose", "keypoints")])
def test_true_shapes_merge_into_the_truth(tmp_path, task, kind):
    pytest.importorskip("pycocotools")
    data = write_coco(tmp_path, painted_records(3, ["blob", "ring"]))
    cfg = task_config(task, 96, {"dataset.tile_size": 96})
    evaluator = Evaluator(data, cfg)
    for batch in local_batches(data, cfg, mode="test"):
        if task == "segment":
            evaluator.add(batch, true_detections(batch), masks=batch.instance_masks())
        else:
            evaluator.add(batch, true_detections(batch), keypoints=batch.keypoints * 96)
    assert evaluator.coco_scores(kind).map == evaluator.coco_scores().map == pytest.approx(1)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda index: index.tiles(8), "size must be a whole number of at least 32"),
        (lambda index: index.tiles(64.5), "size must be"),
        (lambda index: index.tiles(64, 1), "overlap must be from 0 to 0.9, not 1"),
        (lambda index: index.tiles(64, 128), "overlap must be"),
        (lambda index: index.tiles(64, empty_share=-1), "empty_share must be"),
        (lambda index: index.tiles(64).tiles(32), "already cut into tiles"),
        (lambda index: Loader(index.tiles(80), TILED), "dataset.tile_size: .*already cut"),
        (lambda index: Loader(index, {"dataset.tile_size": -64}), "dataset.tile_size must be"),
        (lambda index: Loader(index, {"dataset.tile_overlap": 1.5}), "dataset.tile_overlap must"),
        (lambda index: export(index.tiles(64), "/nowhere"), "Tiles cannot be exported"),
    ],
)
def test_bad_tiles_are_refused_by_name(data, call, message):
    with pytest.raises(DataError, match=message):
        call(open_index(data))


def test_the_commands_take_tiles(data, tmp_path, capsys, decodes):
    keys = ["model.image_size", "64", "dataset.tile_size", "64"]
    main(["check", str(data), "--deep", "--html", str(tmp_path / "page.html"), *keys])
    assert "tiles of 8 images" in capsys.readouterr().out
    main(["preview", str(data), "--out", str(tmp_path / "a.png"), "--device", "cpu", *keys])
    decodes.clear()
    main(["cache", "build", str(data), "--mode", "train", *keys])
    assert len(decodes) == 7 and (tmp_path / "a.png").exists()


@pytest.mark.filterwarnings("error:About")
def test_the_loss_of_small_objects_is_told_with_its_remedy(tmp_path, capsys):
    write_aerial(tmp_path, [(900, 600)], sides=(8, 14))
    remedy = r"100% of the objects .* set dataset\.tile_size to 64"
    allowed = {"dataset.allow_lost_classes": True}
    for mode in ("train", "test"):
        with pytest.warns(DataWarning, match=remedy):
            Loader(tmp_path, config(64, allowed), mode=mode).close()
        Loader(tmp_path, config(64, TILED), mode=mode).close()
    main(["check", str(tmp_path), "model.image_size", "64"])
    assert "warning: train: About 100% of the objects" in capsys.readouterr().out
    for key, value in (("min_box_side", 12), ("max_box_aspect", 1.01)):
        with pytest.warns(DataWarning, match=f"dropped by the box filter.*dataset.train.{key}"):
            Loader(tmp_path, config(64, {**TILED, **allowed}, **{key: value})).close()
    with pytest.warns(DataWarning, match="can hardly be seen.*tile_size to 64"):
        Loader(tmp_path, config(64, min_box_side=0)).close()


def test_a_state_holds_the_block_size_that_orders_tiles_without_augmentation(data):
    plain = {**TILED, "dataset.mosaic": False, "dataset.color": False}
    small, large = (Loader(data, config(64, plain, data_aug=False, block_size=n)) for n in (4, 512))
    with pytest.raises(DataError, match="block_size was 4 and is 512"):
        large.load_state_dict(small.state_dict())
