"""No default turns labelled objects into background, or into their mirror images."""

import json
from dataclasses import replace

import numpy as np
import pytest

from tests.helpers import config, one_epoch, recipe_of, texture, write
from yolo_data import DataError, Dataset, DataWarning, Loader, from_records, mix, open_index
from yolo_data.cli import main
from yolo_data.index import mirrored_pairs
from yolo_data.order.share import EpochShare
from yolo_data.plan import Planner
from yolo_data.plan.settling import boxes_needed

LIMIT = "dataset.max_bbox_per_scale"


def grid_boxes(count, side=100):
    cells = np.column_stack(np.divmod(np.arange(count), 25))
    return np.hstack([cells, cells + 0.95]) * side / 25


def index_with(counts, names=("a",), polygons=False):
    records = []
    for count in counts:
        boxes = grid_boxes(count)
        records.append({"image": texture(100, 100), "boxes": boxes, "classes": [0] * count})
        if polygons:
            records[-1]["polygons"] = boxes[:, [[0, 1], [2, 1], [2, 3]]]
    return from_records(records, list(names), verbose=False)


def counted_only(counts):
    """Return an index that has these numbers of boxes, and nothing else that can be trusted."""
    offsets, sizes = np.append(0, np.cumsum(counts)), np.full((len(counts), 2), 100)
    return replace(index_with([1]), box_offsets=offsets, image_wh=sizes)


def limit_of(data, cfg, **arguments):
    with Loader(data, cfg, device="cpu", **arguments) as loader:
        return loader.cfg.dataset.max_bbox_per_scale


@pytest.mark.parametrize(
    ("train", "limit"),
    [
        ({}, 400),
        ({"mixup": 1.0}, 800),
        ({"cutmix": 1.0, "copy_paste": 1.0}, 600),
        ({"copy_paste": 1.0, "copy_paste_mode": "mirror"}, 800),
    ],
)
def test_crowded_samples_keep_every_box(train, limit, caplog):
    cfg = config(160, zoom_range=[0.5, 0.5], min_box_side=0, mosaic_jitter=0, translate=0, **train)
    with Loader(index_with([95] * 9), cfg, device="cpu") as loader:
        batches = list(loader)
    assert not loader.boxes_cut and batches[0].labels.shape[1] == limit
    assert max(batch.mask().sum(dim=1).max() for batch in batches) > 300
    assert f"{LIMIT} is raised from 300 to {limit}" in caplog.text


def test_a_limit_that_was_raised_rises_further_for_another_dataset(tmp_path):
    with Loader(index_with([350]), config(160), mode="test", device="cpu") as loader:
        cfg = loader.cfg
    (tmp_path / "saved.yaml").write_text(cfg.dump())
    for kept in (cfg, tmp_path / "saved.yaml", Dataset(index_with([350]), config(160), "test").cfg):
        assert limit_of(index_with([350]), kept, mode="test") == 400
        assert limit_of(index_with([450]), kept, mode="test") == 500


def test_the_limit_follows_the_mode_the_tiles_and_the_weights():
    index, cfg = index_with([350, 20, 20, 20, 1, 1]), config(160)
    assert limit_of(index, cfg) == limit_of(index, cfg, seed=3, rank=1, world_size=2) == 500
    assert limit_of(index, cfg, mode="test") == 400
    assert limit_of(index, cfg, image_weights=[9, 1, 1, 1, 1, 1]) == 1400
    assert limit_of(index, cfg, image_weights=[0, 1, 1, 1, 1, 1]) == 300
    assert limit_of(index.tiles(32, overlap=0), cfg) == 300
    assert limit_of(mix([index, index_with([1])], [1, 1]), cfg) == 1400
    assert Dataset(index, cfg, "train")[0][1].shape == (1400, 5)  # It draws with replacement.


def test_a_limit_that_is_set_is_obeyed():
    with pytest.warns(DataWarning, match="lost its 50 smallest boxes"):
        batch = one_epoch(index_with([350]), config(160, {LIMIT: 300}), mode="test")
    assert batch.labels.shape[1] == 300


def test_a_state_with_the_lower_limit_names_it():
    index = index_with([95] * 4)
    with Loader(index, config(160, {LIMIT: 300}), device="cpu") as loader:
        state = loader.state_dict()
    with Loader(index, config(160), device="cpu") as loader:
        loader.load_state_dict(loader.state_dict())
        with pytest.raises(DataError, match=f"set {LIMIT} to 300"):
            loader.load_state_dict(state)


def test_planes_may_not_more_than_double_a_batch():
    cfg = config(160, {"dataset.task": "segment", "dataset.mask_layout": "planes"})
    assert limit_of(index_with([150] * 4, polygons=True), cfg) == 600
    with pytest.raises(DataError, match=f"2.2 times as large.* Set {LIMIT} to 700"):
        limit_of(index_with([170] * 4, polygons=True), cfg)


@pytest.mark.parametrize("seed", range(12))
def test_no_planned_sample_has_more_boxes_than_were_foreseen(seed):
    rng = np.random.default_rng(seed)
    counts = (rng.pareto(1.5, rng.choice([2, 3, 7, 200])) * 60).astype(int) + 1
    steps = {name: float(rng.integers(2)) for name in ("mixup", "cutmix", "copy_paste")}
    mode, block_size = ["other", "mirror"][seed % 2], [4, 512, 512][seed % 3]
    recipe = recipe_of(config(64, {LIMIT: 1}, copy_paste_mode=mode, block_size=block_size, **steps))
    weights = rng.uniform(size=len(counts)) ** 4 if seed % 4 == 0 else None
    index = counted_only(counts)
    planner = Planner.of(counted_only(counts), replace(recipe, is_training=False), seed)
    planner = replace(planner, recipe=recipe, weights=weights)
    needed = boxes_needed(index, recipe, weights)
    for epoch in range(10):
        plan = next(planner.batches(EpochShare(len(counts), len(counts)), epoch, 0))
        assert np.append(counts, 0)[plan.samples.image_ids].sum(axis=1).max() <= needed


def test_a_few_full_images_among_many_are_not_expected_to_meet():
    counts = np.random.default_rng(0).geometric(1 / 7, 100_000)
    counts[:4] = 93
    assert 93 < boxes_needed(counted_only(counts), recipe_of(config())) <= 300
    counts[0] = 1000
    assert 1000 < boxes_needed(counted_only(counts), recipe_of(config())) < 1200


def test_a_hook_may_not_overflow_a_limit_that_nobody_set():
    def crowd(image, labels, rng):
        return image, np.tile([0, 0.5, 0.5, 0.2, 0.2], (301, 1))

    with pytest.raises(DataError, match=f"returned 301 boxes.* Set {LIMIT}"):
        one_epoch(index_with([1]), config(160), augment=crowd)


@pytest.mark.parametrize(
    ("keys", "remedy"),
    [
        ({LIMIT: 10**12}, LIMIT),
        ({LIMIT: 10**30}, LIMIT),
        ({"model.image_size": 10**6}, "model.image_size"),
        ({"model.image_size": 10**30}, "model.image_size"),
        ({"model.micro_batch_size": 10**12}, "batch size"),
    ],
)
def test_a_size_that_cannot_fit_is_refused_before_the_dataset_is_read(tmp_path, keys, remedy):
    with pytest.raises(DataError, match=f"Lower .*{remedy}"):
        Loader(tmp_path / "absent", config(64, keys), device="cpu")
    if "model.micro_batch_size" not in keys:
        with pytest.raises(DataError, match=f"Lower .*{remedy}"):
            Dataset(index_with([1]), config(160, keys), "train")


def write_partly_outlined(folder, outlined, lacking, lacking_class=1):
    """Write a COCO file with one image, whose objects lie side by side."""
    write(folder / "a.png", texture(100, 100))
    annotations = []
    for number, (x0, y0, x1, y1) in enumerate(grid_boxes(outlined + lacking).tolist()):
        annotation = {"id": number, "image_id": 1, "category_id": lacking_class}
        if number < outlined:
            annotation.update(category_id=1, segmentation=[[x0, y0, x1, y0, x1, y1]])
        annotations.append({**annotation, "bbox": [x0, y0, x1 - x0, y1 - y0]})
    categories = [{"id": 1, "name": "pear"}, {"id": 2, "name": "plum"}]
    content = {"images": [{"id": 1, "file_name": "a.png"}], "categories": categories}
    write(folder / "labels.json", json.dumps({**content, "annotations": annotations}))
    return folder


def task_config(task, choice="refuse", **keys):
    chosen = {"dataset.task": task, "dataset.mask_ratio": 1, "dataset.missing_outlines": choice}
    return config(100, {**chosen, **{f"dataset.{key}": value for key, value in keys.items()}})


@pytest.mark.parametrize("task", ["segment", "obb"])
@pytest.mark.parametrize("as_index", [False, True])
def test_objects_without_an_outline_need_a_choice(tmp_path, task, as_index):
    data = write_partly_outlined(tmp_path, 4, 8)
    data = open_index(data) if as_index else data
    for keys in ({}, {"tile_size": 64}):
        with pytest.raises(DataError, match=r"8 of the 12 objects .*a\.png.*missing_outlines"):
            Loader(data, task_config(task, **keys))
    for choice, count in (("drop", 4), ("box", 12)):
        assert one_epoch(data, task_config(task, choice), mode="test").mask().sum() == count
        tiles = one_epoch(data, task_config(task, choice, tile_size=64), mode="test")
        assert tiles.mask()[0].sum() == count


@pytest.mark.parametrize("task", ["segment", "obb"])
def test_records_without_an_outline_need_a_choice_too(task):
    index = mix([index_with([2], polygons=True), index_with([2])])
    record = {"image": texture(100, 100), "boxes": grid_boxes(3), "classes": [0] * 3}
    polygons = [[[0, 0], [3, 0], [3, 3]], None, None]
    partly = from_records([{**record, "polygons": polygons}], ["a"], verbose=False)
    with pytest.raises(DataError, match="2 of the 3 objects"):
        Loader(partly, task_config(task))
    assert one_epoch(index, task_config(task, "box"), mode="test").mask().sum() == 4


def test_a_box_serves_as_a_mask_even_where_no_object_has_another(tmp_path):
    batch = one_epoch(
        write_partly_outlined(tmp_path, 0, 2), task_config("segment", "box"), mode="test"
    )
    expected = np.zeros((100, 100))
    expected[:4, :4], expected[4:8, :4] = 1, 2
    assert np.array_equal(batch.masks[0], expected)


def test_a_stray_few_pass_unless_they_are_a_class(tmp_path):
    for name, outlined, lacking in (("small", 27, 3), ("large", 495, 5)):
        Loader(
            write_partly_outlined(tmp_path / name, outlined, lacking), task_config("segment")
        ).close()
    data = write_partly_outlined(tmp_path / "class", 495, 5, lacking_class=2)
    with pytest.raises(DataError, match="5 of the 5 objects of the class 'plum'"):
        Loader(data, task_config("segment"), mode="test")
    Loader(data, task_config("segment", classes=["pear"]), mode="test").close()


def cars_and_balls(ball_box, images=4, cars=5):
    boxes = [[60 * car, 0, 60 * car + 50, 50] for car in range(cars)] + [ball_box]
    record = {"image": np.zeros((400, 1600, 3), np.uint8), "classes": [0] * cars + [1]}
    return from_records([{**record, "boxes": boxes}] * images, ["car", "ball"], verbose=False)


@pytest.mark.filterwarnings("error:About")
def test_a_class_that_the_filter_would_remove_is_refused():
    index = cars_and_balls([100, 100, 110, 110])
    with pytest.raises(DataError, match=r"'ball'.*tile_size.*image_size.*17%.*allow_lost_classes"):
        Loader(index, config(160))
    with pytest.warns(DataWarning, match="100% of the objects of the class 'ball'"):
        batch = one_epoch(index, config(160, {"dataset.allow_lost_classes": True}))
    assert not (batch.classes() == 1).any()
    assert (one_epoch(index, config(160, {"dataset.tile_size": 160})).classes() == 1).any()
    with pytest.warns(DataWarning, match="'ball' can hardly be seen"):
        Loader(index, config(160), mode="test").close()
    Loader(cars_and_balls([100, 100, 110, 110], cars=20), config(160)).close()  # Under 5%.


def test_a_rare_class_that_the_filter_would_remove_is_told():
    index = cars_and_balls([100, 100, 110, 110], images=10, cars=24)
    with pytest.warns(DataWarning, match="100% of the objects of the class 'ball'"):
        Loader(index, config(160)).close()


def test_a_thin_class_is_refused_unless_a_turn_keeps_it():
    index, keys = cars_and_balls([0, 100, 1500, 140]), {"dataset.train.max_box_aspect": 20}
    with pytest.raises(DataError, match=r"'ball'.*max_box_aspect"):
        Loader(index, config(160, keys))
    assert (one_epoch(index, config(160, keys, degrees=45)).classes() == 1).any()


def test_a_class_is_found_among_many_boxes_that_repeat_a_pattern():
    index = cars_and_balls([100, 100, 110, 110], images=1)
    rows = np.tile(index.box_rows, (19_000, 1))
    with pytest.raises(DataError, match="'ball'"):
        Loader(replace(index, box_rows=rows, box_offsets=np.array([0, len(rows)])), config(160))


def test_check_fails_where_a_loader_would_refuse(tmp_path, capsys):
    write(tmp_path / "images/a.png", np.zeros((400, 1600, 3), np.uint8))
    write(tmp_path / "labels/a.txt", "".join(f"0 0.{n} 0.5 0.002 0.01\n" for n in range(1, 5)))
    assert main(["check", str(tmp_path)]) == 1
    assert "error: train: About 100% of the objects of the class '0'" in capsys.readouterr().out


@pytest.mark.parametrize(
    "names",
    [
        *("left,right", "turn_left,turn_right", "leftHand,rightHand", "Left Eye,Right Eye"),
        *("l_eye,r_eye", "LEye,REye", "lhand,rhand", "hand.L,hand.R", "L,R", "LEFT,RIGHT"),
        *("turnleft,turnright", "34 Turn left,33 Turn right", "left_to_right,right_to_left"),
        *(
            "door_lh,door_rh",
            "links,rechts",
            "bras gauche,bras droit",
            "main gauche,main droite",
            "左转,右转",
            "L_R_paw,R_R_paw",
            "keep-left,Keep Right",
        ),
    ],
)
def test_names_that_differ_in_their_side_pair_up(names):
    assert mirrored_pairs(["stop", *names.split(",")]) == [(1, 2)]


@pytest.mark.parametrize(
    "names",
    ["lock,rock", "lamp,ramp", "light,right", "left luggage,right whale", "l,r,a,b,c,d,e,f,g,h"],
)
def test_other_names_do_not(names):
    assert not mirrored_pairs(names.split(","))


def test_classes_with_sides_are_not_flipped_unless_that_is_set(caplog):
    def flips(index, **train):
        cfg = config(100, {"dataset.mosaic": False}, scale=0, translate=0, **train)
        return bool((one_epoch(index, cfg).labels[:, 0, 1] > 0.5).any())

    index = index_with([1] * 16, names=("turn_left", "turn_right", "stop"))
    assert not flips(index) and "'turn_left' would then look like 'turn_right'" in caplog.text
    assert flips(index, fliplr=0.5)
    assert not flips(index.select(classes=["turn_left"]))
    assert not flips(index.select(classes={"turn_left": "a", "turn_right": "b"}))
    assert flips(index.select(classes={"turn_left": "turn", "turn_right": "turn"}))
