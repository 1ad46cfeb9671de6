"""Tasks in every loader, command and adapter, and on real data."""

import json
import pickle

import cv2
import numpy as np
import pytest
import torch

from tests.helpers import assert_same, joined, one_epoch
from tests.plan.painted import (
    centres,
    inside,
    iou,
    names_of,
    painted_records,
    task_config,
    write_coco,
)
from tests.service.serving import assert_same_batches, connect, local_batches, serving, ticket
from yolo_data import DataError, Dataset, Loader, from_records, mix, open_index
from yolo_data.cli import main
from yolo_data.detect import Evaluator
from yolo_data.ipu import IpuLoader
from yolo_data.layout.letterbox import fitted_wh
from yolo_data.service import RemoteLoader

RECORDS = painted_records(8)
PLANES = {"dataset.mask_layout": "planes"}
FIELDS = {"segment": "masks", "planes": "masks", "pose": "keypoints", "obb": "oriented"}
each_task = pytest.mark.parametrize("task", FIELDS)


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    return write_coco(tmp_path_factory.mktemp("data"), RECORDS)


def recipe(task, size=64, keys=None):
    keys = {"dataset.mask_ratio": 2, **(PLANES if task == "planes" else {}), **(keys or {})}
    return task_config("segment" if task == "planes" else task, size, keys, copy_paste=0.5)


@each_task
@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_a_batch_is_a_wider_tuple_that_survives_copying(data, task, device):
    batch = one_epoch(data, recipe(task), device)
    assert batch._fields == ("images", "labels", "sizes", "indices", FIELDS[task])
    assert all(map(torch.equal, batch[1:], one_epoch(data, recipe(task))[1:])) and batch[4].any()
    for copy in (pickle.loads(pickle.dumps(batch)), batch.to("cpu"), batch._replace()):
        assert type(copy) is type(batch) and copy.first_class == 1
        assert_same(copy, batch)


@each_task
def test_a_state_resumes_and_guards_the_shapes(data, task):
    with Loader(data, recipe(task), device="cpu") as first:
        batches = iter(first)
        next(batches)
        state, expected = json.loads(json.dumps(first.state_dict())), next(batches)
    with Loader(data, recipe(task), device="cpu") as second:
        second.load_state_dict(state)
        assert_same(next(iter(second)), expected)
    with Loader(data, recipe("detect")) as other, pytest.raises(DataError, match="task"):
        other.load_state_dict(state)
    index = open_index(data, "train", recipe(task))
    index.geometry.points[0] += 0.01
    with Loader(index, recipe(task)) as other, pytest.raises(DataError, match="shapes"):
        other.load_state_dict(state)


@each_task
def test_the_service_sends_the_field_as_a_fifth_column(data, task):
    flight = pytest.importorskip("pyarrow.flight")
    with serving(data, recipe(task)) as address:
        with RemoteLoader(address, device="cpu") as loader:
            assert_same_batches(loader, local_batches(data, recipe(task)))
        with connect(address) as client:
            table = client.do_get(flight.Ticket(ticket(address, stop=1))).read_all()
    assert table.schema.names[:-1] == ["images", "labels", "sizes", "indices"]


@pytest.mark.parametrize("task", ["segment", "pose"])
def test_the_ring_carries_the_field(data, task, poptorch):
    keys = {"ipuopts.device_iterations": 1, "ipuopts.gradient_accumulation": 1}
    with IpuLoader(data, recipe(task, keys=keys)) as loader:
        batch = joined([each._replace(images=each.images.clone()) for each in loader])
    assert_same(batch, one_epoch(data, recipe(task)))


@each_task
def test_a_dataset_gives_a_fifth_tensor(data, task):
    expected = one_epoch(data, recipe(task), mode="test")
    assert torch.equal(Dataset(data, recipe(task), "test")[3][4], expected[4][3])
    assert Dataset(data, recipe(task), "train")[3][4].shape == expected[4].shape[1:]


@pytest.mark.parametrize("is_opened_for_it", [True, False])
def test_shapes_follow_select_split_and_mix(data, is_opened_for_it):
    cfg = recipe("planes", 256, {"dataset.mask_ratio": 1})
    index = open_index(data, "val", cfg if is_opened_for_it else None)
    names, records = names_of(RECORDS), from_records(RECORDS[:2], names_of(RECORDS))
    chosen = mix([records, index.select(names[:2:-1]).split(0.5)[1]]).select(images=[-1, 0, 2, 1])
    batch = one_epoch(chosen, cfg, mode="test")
    assert batch.mask().sum() >= 6
    for classes, masks in zip(batch.classes().tolist(), batch.masks_to_original()):
        for class_id, mask in zip(classes, masks.numpy()):
            image, place = divmod(names.index(chosen.names[class_id]), 2)
            assert (
                iou(mask, inside(RECORDS[image]["polygons"][place], *centres(*mask.shape[::-1])))
                == 1
            )


def test_a_mix_refuses_other_keypoints(data):
    two = [{**record, "keypoints": [own[:2] for own in record["keypoints"]]} for record in RECORDS]
    with pytest.raises(DataError, match=r"the same keypoints.* 3 \(left_hand.* and 2"):
        Loader(mix([open_index(data), from_records(two, names_of(RECORDS))]), recipe("pose"))


def test_each_shape_maps_back_to_the_original(data):
    keys = {"model.image_width": 160, "model.image_height": 192, "dataset.mask_ratio": 1}
    masks, pose, obb = (
        one_epoch(data, recipe(task, keys=keys), mode="test") for task in ("segment", "pose", "obb")
    )
    exact = one_epoch(data, recipe("obb", 256), mode="test").oriented_to_original()
    np.testing.assert_allclose(obb.oriented_to_original()[..., :2], exact[..., :2], atol=2)
    assert (
        not obb.oriented_to_original()[:, 2:].any()
        and not pose.keypoints_to_original()[:, 2:].any()
    )
    for sample, record in enumerate(RECORDS):
        np.testing.assert_allclose(
            pose.keypoints_to_original()[sample, :2], record["keypoints"], atol=1e-3
        )
        for mask, polygons in zip(masks.masks_to_original()[sample], record["polygons"]):
            assert (
                iou(mask.numpy(), inside(polygons, *centres(*record["image"].shape[1::-1]))) > 0.95
            )


@pytest.mark.parametrize("task", ["segment", "planes", "pose"])
def test_torchvisions_models_take_the_targets(data, task):
    models = pytest.importorskip("torchvision.models.detection")
    batch = one_epoch(data, recipe(task))
    images, targets = batch.to_torchvision()
    assert all(len(each[FIELDS[task]]) == len(each["boxes"]) for each in targets)
    if task == "pose":
        expected = batch.keypoints[0, batch.mask()[0]] * torch.tensor([64, 64, 1])
        assert torch.equal(targets[0]["keypoints"], expected)
    else:
        assert torch.equal(
            targets[0]["masks"][:, ::2, ::2] > 0, batch.instance_masks()[0, batch.mask()[0]]
        )
    backbone = torch.nn.Conv2d(3, 4, 8, 8)
    backbone.out_channels = 4
    anchors = models.anchor_utils.AnchorGenerator(((16, 32),), ((1.0,),))
    options = {"rpn_anchor_generator": anchors, "min_size": 64, "box_batch_size_per_image": 8}
    if task == "pose":
        model = models.KeypointRCNN(backbone, 17, num_keypoints=3, **options)
    else:
        model = models.MaskRCNN(backbone, 17, **options)
    losses = model(images[:2], targets[:2])
    assert losses["loss_keypoint" if task == "pose" else "loss_mask"] > 0


def truth_as_detections(batch):
    rows = torch.cat([batch.corners(), batch.mask()[..., None], batch.classes()[..., None]], -1)
    return rows, batch.mask().sum(1)


def scored(data, task, size, shift=0, **keys):
    cfg = task_config(task, size, {**PLANES, "dataset.max_bbox_per_scale": 32, **keys})
    evaluator = Evaluator(data, cfg)
    with Loader(data, cfg, mode="test", device="cpu") as loader:
        for batch in loader:
            if task == "segment":
                shapes = {"masks": batch.instance_masks().roll(shift, -1)}
            else:
                shapes = {"keypoints": batch.keypoints[..., :2] * size + shift}
            evaluator.add(batch, truth_as_detections(batch), **shapes)
    return evaluator


@pytest.mark.parametrize(("task", "kind"), [("segment", "segm"), ("pose", "keypoints")])
@pytest.mark.parametrize("source", ["coco", "records"])
def test_the_truth_scores_one_and_a_shifted_shape_less(data, task, kind, source):
    pytest.importorskip("pycocotools")
    data = data if source == "coco" else from_records(RECORDS, names_of(RECORDS))
    assert scored(data, task, 256).coco_scores(kind).map == pytest.approx(1)
    shifted = scored(data, task, 256, shift=20)
    assert shifted.coco_scores(kind).map < 0.9 and shifted.coco_scores().map == pytest.approx(1)
    with pytest.raises(DataError, match="give Evaluator"):
        shifted.coco_scores("segm" if task == "pose" else "keypoints")


@pytest.mark.parametrize(
    ("task", "kind", "file"),
    [("segment", "segm", "instances"), ("pose", "keypoints", "person_keypoints")],
)
def test_scores_on_coco_are_those_of_pycocotools(samples, tmp_path, task, kind, file):
    cocoeval, data = pytest.importorskip("pycocotools.cocoeval"), samples / "coco-instances"
    evaluator = scored(data, task, 640, shift=3)
    evaluator.save_results(tmp_path / "results.json")
    truth = pytest.importorskip("pycocotools.coco").COCO(f"{data}/annotations/{file}_val2017.json")
    theirs = cocoeval.COCOeval(truth, truth.loadRes(str(tmp_path / "results.json")), kind)
    theirs.evaluate(), theirs.accumulate(), theirs.summarize()
    assert 0.1 < theirs.stats[0] < 0.99
    assert evaluator.coco_scores(kind)[:2] == pytest.approx(theirs.stats[:2])


@pytest.mark.filterwarnings("ignore:__array__")
def test_masks_of_coco_are_those_of_pycocotools(samples):
    data = samples / "coco-instances"
    truth = pytest.importorskip("pycocotools.coco").COCO(
        f"{data}/annotations/instances_val2017.json"
    )
    index, cfg = open_index(data, "val"), task_config("segment", 640, PLANES)
    cfg.dataset.max_bbox_per_scale = 32
    batch, scores = one_epoch(data, cfg, mode="test"), []
    for image_id, masks in zip(index.coco_ids.image_ids, batch.masks_to_original()):
        objects = [each for each in truth.imgToAnns[image_id] if not each["iscrowd"]]
        assert len(objects) == len(masks)
        scores += [iou(m.numpy(), truth.annToMask(each) > 0) for m, each in zip(masks, objects)]
    # pycocotools moves each point to a fifth of a pixel, which tells on the smallest objects.
    assert np.mean(scores) > 0.99 and min(scores) > 0.94
    assert scored(data, "segment", 640).coco_scores("segm").map > 0.995

    evaluator = Evaluator(data, cfg)
    masks = []
    for image_id, (width, height) in zip(index.coco_ids.image_ids, index.image_wh.tolist()):
        objects = [each for each in truth.imgToAnns[image_id] if not each["iscrowd"]]
        own, (w, h) = torch.zeros(len(objects), 640, 640), fitted_wh(np.array([width, height]), 640)
        for mask, each in zip(own[:, (640 - h) // 2 :, (640 - w) // 2 :], objects):
            mask[:h, :w] = torch.from_numpy(cv2.resize(np.float32(truth.annToMask(each)), (w, h)))
        masks.append(own)
    evaluator.add(batch, truth_as_detections(batch), masks=masks)
    assert evaluator.coco_scores("segm").map == pytest.approx(1)


@pytest.mark.filterwarnings("ignore:.*a corner outside")
@pytest.mark.parametrize("task", ["segment", "pose", "obb"])
def test_the_commands_take_a_task(data, task, tmp_path, capsys, monkeypatch):
    monkeypatch.setattr("yolo_data.cli.bench._SYNTHETIC_IMAGES", 8)
    monkeypatch.setattr("yolo_data.check.statistics._ENOUGH_SAMPLES", 16)
    keys = ["dataset.task", task, "model.image_size", "64", "dataset.train.copy_paste", "0.5"]
    for command in (
        ["preview", "--data", data, "--out", tmp_path / "shapes.png"],
        ["check", "--data", data, "--ignore", "near_copies", "--html", tmp_path / "check.html"],
        ["export", "--data", data, "--out", tmp_path / "out"],
        ["bench", "--epochs", "1"],
    ):
        assert not main([*map(str, command), *keys]), capsys.readouterr()
    assert f"task: {task}" in (tmp_path / "out/data.yaml").read_text()
    main(["preview", "--data", str(data), "--out", str(tmp_path / "boxes.png"), *keys[2:]])
    assert (tmp_path / "shapes.png").read_bytes() != (tmp_path / "boxes.png").read_bytes()


def test_classes_with_keypoints_of_their_own_are_scored_by_name(tmp_path):
    pytest.importorskip("pycocotools")
    file = write_coco(tmp_path, RECORDS, ["val"]) / "annotations/instances_val.json"
    content = json.loads(file.read_text())
    for category in content["categories"][1::2]:
        category["keypoints"] = ["head", "tail", "left_hand"]
    file.write_text(json.dumps(content))
    assert scored(tmp_path, "pose", 256).coco_scores("keypoints").map == pytest.approx(1)
