"""A batch knows where its originals lie, or says that it does not, whatever is done to it."""

import dataclasses
import pickle

import numpy as np
import pytest
import torch
from torch.nn.functional import interpolate

from tests.helpers import config, one_epoch, write_dataset
from tests.plan.painted import iou, paint_of, painted_records, task_config, write_coco
from tests.service.serving import serving
from yolo_data import Batch, DataError, Loader
from yolo_data.config import TrainSettings
from yolo_data.detect import Evaluator

RECORDS = painted_records(4)
STILL = {"mosaic_probability": 0, "scale": 0, "translate": 0, "fliplr": 0}
WAY_BACK = {
    "detect": "to_original",
    "segment": "masks_to_original",
    "pose": "keypoints_to_original",
    "obb": "oriented_to_original",
}
STEPS = {
    **dict.fromkeys(["mosaic_probability", "mixup", "cutmix", "copy_paste", "zoom_out"], 1),
    **dict.fromkeys(["iou_crop", "fliplr", "flipud", "rot90", "photometric", "gray", "bgr"], 1),
    **dict.fromkeys(["scale", "translate", "mosaic_jitter", "cutout"], 0.3),
    **dict.fromkeys(["hsv_h_gain", "hsv_s_gain", "hsv_v_gain"], 0.3),
    "degrees": 20,
    "shear": 20,
    "perspective": 0.005,
    "zoom_range": [0.5, 0.6],
}


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    return write_coco(tmp_path_factory.mktemp("data"), RECORDS)


def val_batch(data, task="detect", size=128, keys=None, **arguments):
    return one_epoch(data, task_config(task, size, keys), mode="test", **arguments)


def resized(batch, width, height):
    return interpolate(batch.images, (height, width), mode="nearest-exact")


def is_true_to_the_records(batch, corners):
    """Say whether each box is one of its leading image's."""
    for image, found, is_real in zip(batch.indices.tolist(), corners, batch.mask()):
        errors = np.abs(found[is_real].numpy()[:, None] - RECORDS[image]["boxes"]).max(axis=2)
        if (errors.min(axis=1) > 0.5).any():
            return False
    return True


def test_every_probability_of_the_recipe_is_tried_below():
    numbers = {each.name for each in dataclasses.fields(TrainSettings) if each.type == "float"}
    assert all("box" in name or "cutout" in name for name in numbers - STEPS.keys())


@pytest.mark.parametrize("step", STEPS)
def test_a_step_is_called_warping_exactly_if_the_way_back_would_be_wrong(data, step):
    batch = one_epoch(data, config(128, **{**STILL, step: STEPS[step]}))
    unaware = Batch.of(*batch, mode="train", cfg=config(128, **STILL))
    assert batch.is_warped != is_true_to_the_records(batch, unaware.to_original())
    assert Batch.of(*batch, mode="train", cfg=config(**{**STILL, step: STEPS[step]})).is_warped == (
        batch.is_warped
    )


@pytest.mark.parametrize("task", WAY_BACK)
@pytest.mark.parametrize("mode", ["train", "test"])
def test_a_warped_batch_refuses_every_way_back(data, task, mode):
    cfg = task_config(task, 64, {"dataset.test.data_aug": True})
    batch = pickle.loads(pickle.dumps(one_epoch(data, cfg, mode=mode))).to("cpu")
    batch = batch.replace(images=resized(batch, 32, 32))
    with pytest.raises(DataError, match="Augmentation has moved"):
        getattr(batch, WAY_BACK[task])()
    inputs = batch.to_ultralytics()
    for key in ("ori_shape", "ratio_pad"):
        with pytest.raises(DataError, match=f"^There is no {key}"):
            inputs[key]
        assert inputs.get(key) is None
    inputs = batch.to_transformers()
    assert inputs["pixel_mask"].all() and inputs["labels"][0]["orig_size"].tolist() == [32, 32]
    with pytest.raises(DataError, match=r"test-mode loader|Augmentation has moved"):
        Evaluator(data, config(64)).add(batch, [torch.zeros(0, 6)] * 4)


def test_a_served_batch_knows_whether_it_is_warped(tmp_path):
    pytest.importorskip("pyarrow.flight")
    from yolo_data.service import RemoteLoader

    with serving(write_dataset(tmp_path, 4), config(32)) as address:
        for mode in ("train", "test"):
            with RemoteLoader(address, mode=mode, device="cpu") as loader:
                assert next(iter(loader)).is_warped == (mode == "train")


def test_a_hook_warps_a_batch_only_by_moving_a_box(data):
    def mirror(image, labels, rng):
        labels[:, 1] = 1 - labels[:, 1]
        return image[:, ::-1], labels

    assert val_batch(data, augment=mirror).is_warped
    batch = val_batch(data, augment=lambda image, labels, rng: (255 - image, labels[1:]))
    assert is_true_to_the_records(batch, batch.to_original())
    with Loader(data, config(64), mode="test", device="cpu", augment=mirror) as loader:
        assert loader.sample(0).is_warped


@pytest.mark.parametrize("mode", ["train", "test"])
def test_loose_tensors_make_a_batch_only_with_their_mode(data, mode):
    batch = one_epoch(data, config(), mode=mode)
    with pytest.raises(DataError, match=r"Batch\.of"):
        Batch(*batch)
    for rebuilt in (Batch.of(*batch, mode=mode), type(batch)(*batch)):
        assert type(rebuilt) is type(batch)


@pytest.mark.parametrize(
    "keys", [{"dataset.fit": "stretch"}, {"model.uint_io": False, "dataset.mean": [0.5]}]
)
def test_loose_tensors_of_another_recipe_need_their_config(data, keys):
    with pytest.raises(DataError, match=r"Batch\.of.* cfg"):
        Batch.of(*val_batch(data, keys=keys), mode="test").to_original()


@pytest.mark.slow
def test_a_trainer_may_not_round_the_labels(data):
    precision = pytest.importorskip("lightning.pytorch.plugins").HalfPrecision("bf16-true")
    with pytest.raises(DataError, match="bf16-mixed"):
        precision.convert_input(val_batch(data))


@pytest.mark.parametrize("task", WAY_BACK)
@pytest.mark.parametrize("size", [(384, 384), (96, 96), (256, 128)])
def test_every_field_follows_resized_images(data, task, size):
    batch = val_batch(data, task, keys={"dataset.mask_ratio": 2})
    fields = {"images": resized(batch, *size)}
    if size[0] != size[1]:
        with pytest.raises(DataError, match=r"labels=batch\.labels"):
            batch.replace(**fields)
        fields["labels"] = batch.labels
        if task == "obb":
            with pytest.raises(DataError, match="skews oriented boxes"):
                batch.replace(**fields)
            return
    other = pickle.loads(pickle.dumps(batch.replace(**fields)))
    torch.testing.assert_close(other.to_original(), batch.to_original(), atol=1e-3, rtol=0)
    torch.testing.assert_close(other.to_ultralytics()["bboxes"], batch.to_ultralytics()["bboxes"])
    (gain_y, gain_x), (left, top) = other.to_ultralytics()["ratio_pad"][0]
    corners = (other.corners()[0, :2].numpy() - [left, top] * 2) / ([gain_x, gain_y] * 2)
    np.testing.assert_allclose(corners, batch.to_original()[0, :2], atol=1e-3)

    found, expected = (getattr(each, WAY_BACK[task])() for each in (other, batch))
    if task == "segment":
        assert other.masks.shape[1:] == (size[1] // 2, size[0] // 2)
        assert min(map(iou, found, expected)) > 0.85
    else:
        torch.testing.assert_close(found, expected, atol=1e-3, rtol=0)
    assert type(other.replace(images=batch.images, labels=batch.labels)) is type(batch)


def test_what_cannot_follow_is_refused(data):
    batch = val_batch(data, "segment", keys={"dataset.mask_ratio": 4})
    swapped = batch.labels[:, [1, 0, *range(2, 24)]]
    for fields, message in [
        ({"images": resized(batch, 50, 50)}, "mask_ratio, 4, must divide"),
        ({"images": batch.images[:2]}, "same number of samples"),
        ({"labels": swapped}, "masks cannot follow"),
    ]:
        with pytest.raises(DataError, match=message):
            batch.replace(**fields)
    assert batch.replace(images=batch.images, labels=swapped, masks=batch.masks).is_warped
    one_class = batch.labels * torch.tensor([0, 1, 1, 1, 1])
    assert not batch.replace(images=batch.images // 2, labels=one_class).is_warped


@pytest.mark.parametrize("layout", ["overlap", "planes"])
@pytest.mark.parametrize(("mode", "side"), [("train", 128), ("test", 128), ("test", 192)])
def test_masks_for_transformers_lie_on_their_paint(data, layout, mode, side):
    keys = {"dataset.mask_layout": layout, "dataset.mask_ratio": 2}
    cfg = task_config("segment", 128, keys, **{**STILL, "fliplr": 0.5})
    batch = one_epoch(data, cfg, mode=mode, batch_size=5)
    inputs = batch.replace(images=resized(batch, side, side)).to_transformers()
    for image, labels in zip(inputs["pixel_values"], inputs["labels"]):
        paint = paint_of(image * 255)
        assert labels["masks"].shape == (2, side, side)
        for mask, number in zip(labels["masks"].numpy(), labels["class_labels"].tolist()):
            assert iou(mask > 0, paint == number) > 0.75


def test_keypoints_and_oriented_boxes_reach_the_other_libraries(data):
    pose, obb = val_batch(data, "pose"), val_batch(data, "obb")
    assert torch.equal(pose.keypoints_to_original(pose.keypoints), pose.keypoints_to_original())
    for place, record in enumerate(RECORDS):
        original_wh = pose.sizes[place].numpy()
        keypoints = pose.to_transformers()["labels"][place]["keypoints"].numpy()
        np.testing.assert_allclose(keypoints * [*original_wh, 1], record["keypoints"], atol=1e-3)
        labels = obb.to_transformers()["labels"][place]
        centres = labels["oriented"][:, :2] / labels["size"].flip(0) * obb.sizes[place]
        torch.testing.assert_close(centres, obb.oriented_to_original()[place, :2, :2])
        assert torch.equal(obb.to_torchvision()[1][place]["oriented"], obb.oriented[place, :2])


def test_choosing_samples_or_trimming_the_padding_warps_nothing(data):
    batch = val_batch(data)
    chosen = batch.replace(**{name: tensor[[2, 0]] for name, tensor in batch._asdict().items()})
    assert torch.equal(chosen.to_original(), batch.to_original()[[2, 0]])
    trimmed = batch.replace(images=batch.images / 255, labels=batch.labels[:, :50])
    assert torch.equal(trimmed.to_original(), batch.to_original()[:, :50])
    assert batch.replace(images=batch.images.flip(0), labels=batch.labels.flip(0)).is_warped


def test_channels_on_the_last_axis_are_not_taken_for_a_stretch(data):
    batch = val_batch(data)
    with pytest.raises(DataError, match=r"must stay \(B, C, H, W\)"):
        batch.replace(images=batch.images.permute(0, 2, 3, 1), labels=batch.labels)
