"""Stretching, normalising, crops, zooms, turns and colours, against torchvision and plain numpy."""

import itertools
import pickle

import cv2
import numpy as np
import pytest
import torch
from torchvision.transforms import functional

from tests.helpers import ROW, config, joined, one_epoch, recipe_of, texture, write, write_dataset
from tests.plan.painted import KEEP_ALL, iou, names_of, paint_of, painted_records, task_config
from tests.service.serving import assert_same_batches, local_batches, serving
from yolo_data import DataError, DataWarning, Loader, from_records, load_config, open_index
from yolo_data.order.share import EpochShare
from yolo_data.plan import Planner
from yolo_data.plan.labels import labels_for

STILL = {"scale": 0, "translate": 0, "fliplr": 0}
LONE = {"dataset.mosaic": False, "dataset.color": False}
MEAN, STD = [0.485, 0.456, 0.406], [0.229, 0.224, 0.225]
NORMALISED = {"model.uint_io": False, "dataset.mean": MEAN, "dataset.std": STD}


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    return write_dataset(tmp_path_factory.mktemp("data"), 8)


def detr(*keys):
    return load_config(
        "training-detr", ["model.image_size", 64, "model.micro_batch_size", 4, *keys]
    )


def plans(index, cfg, epochs=1):
    planner, share = Planner.of(index, recipe_of(cfg), 0), EpochShare(len(index), len(index))
    return [plan.samples for plan in itertools.islice(planner.batches(share, 0, 0), epochs)]


def test_a_stretch_fills_the_output_and_leads_back(tmp_path, device):
    image = texture(150, 25)
    write(tmp_path / "images/a.png", image)
    write(tmp_path / "labels/a.txt", "0 0.3 0.6 0.2 0.4")
    cfg = config(50, {"dataset.fit": "stretch"})
    batch = pickle.loads(pickle.dumps(one_epoch(tmp_path, cfg, device, mode="test", batch_size=1)))
    expected = cv2.resize(cv2.resize(image, (50, 25), interpolation=cv2.INTER_AREA), (50, 50))
    assert np.abs(batch.images[0].permute(1, 2, 0).numpy() - 1.0 * expected).max() <= 1
    np.testing.assert_allclose(batch.to_original()[0, 0], [30, 10, 60, 20], atol=1e-4)
    assert batch.to_ultralytics()["ratio_pad"] == [((2, 1 / 3), (0, 0))] and batch.fit == "stretch"


def test_floats_are_normalised_and_adapters_undo_it(data, device):
    keys = {"dataset.fill": 7, "dataset.color": False}
    plain = one_epoch(data, config(40, keys, cutout=0.5), device)
    batch = one_epoch(
        data, config(40, {**keys, **NORMALISED, "model.precision": "single"}, cutout=0.5), device
    )
    torch.testing.assert_close(batch.images, functional.normalize(plain.images / 255, MEAN, STD))
    assert (plain.images == 7).float().mean() > 0.05
    for copy in (batch, pickle.loads(pickle.dumps(batch)), batch._replace()):
        assert (copy.mean, copy.std, copy.first_class) == (tuple(MEAN), tuple(STD), 1)
        assert torch.equal(copy.to_ultralytics()["img"], plain.images)
        torch.testing.assert_close(copy.to_torchvision()[0], plain.to_torchvision()[0])
    with pytest.raises(DataError, match=r"dataset\.mean needs float images"):
        Loader(data, {"dataset.mean": MEAN})


@pytest.mark.parametrize("mode", ["train", "test"])
def test_the_service_gives_the_same_batches(data, mode):
    pytest.importorskip("pyarrow.flight")
    from yolo_data.service import RemoteLoader

    cfg = detr("dataset.mean", MEAN, "dataset.std", STD, "dataset.color", True)
    with serving(data, cfg) as address, RemoteLoader(address, mode=mode, device="cpu") as loader:
        assert_same_batches(loader, local_batches(data, cfg, mode=mode))


def test_photometric_distortion_is_torchvisions_and_spares_the_border(tmp_path, device):
    for number in range(16):
        write(tmp_path / f"images/{number:02}.png", texture(32, 28, number) // (1 + number % 3))
        write(tmp_path / f"labels/{number:02}.txt", ROW)
    cfg = config(32, LONE, photometric=0.7, **STILL)
    batch, (samples,) = one_epoch(tmp_path, cfg, device), plans(open_index(tmp_path), cfg)
    assert (batch.images[:, :, :2] == 114).all()
    for image, number, amounts, shuffle in zip(
        batch.images, batch.indices.tolist(), samples.distortions.tolist(), samples.colour_maps
    ):
        expected = functional.to_tensor(texture(32, 28, number) // (1 + number % 3))
        for name, amount in zip(
            ("brightness", "contrast", "saturation", "hue", "contrast"), amounts
        ):
            expected = getattr(functional, f"adjust_{name}")(expected, amount)
        assert (image[:, 2:30] - 255 * expected[shuffle.argmax(axis=1)]).abs().max() < 1.2


def test_grey_and_bgr_come_after_all_else(data, device):
    plain, swapped, grey = (
        one_epoch(data, config(32, cutout=1, **keys), device).images.float()
        for keys in ({}, {"bgr": 1}, {"gray": 1})
    )
    assert torch.equal(swapped, plain.flip(1))
    assert (grey - functional.rgb_to_grayscale(plain)).abs().max() <= 1.05
    assert torch.equal(grey, grey.flip(1))
    with pytest.warns(DataWarning, match=r"no effect from dataset\.train\.gray"):
        Loader(data, config(32, {"model.input_channels": 1}, gray=1)).close()


@pytest.mark.parametrize("fit", ["letterbox", "stretch"])
def test_a_turn_is_the_sample_of_an_output_on_its_side(data, fit):
    def epoch(width, height, **train):
        keys = {"model.image_width": width, "model.image_height": height, "dataset.fit": fit}
        return local_batches(data, config(keys=keys, **train), epochs=2, batch_size=1)

    turns = []
    for turned, wide, tall in zip(epoch(150, 130, rot90=0.8), epoch(150, 130), epoch(130, 150)):
        choices = [torch.rot90((wide, tall)[k % 2].images, k, (2, 3)) for k in range(4)]
        errors = [((turned.images - each.float()).abs() > 1).float().mean() for each in choices]
        turns.append(int(np.argmin(errors)))
        assert min(errors) < 0.01
        _, x, y, w, h = (wide, tall)[turns[-1] % 2].labels[0, turned.mask()[0]].T
        for _ in range(turns[-1]):
            x, y, w, h = y, 1 - x, h, w
        torch.testing.assert_close(
            turned.labels[turned.mask()][:, 1:], torch.stack([x, y, w, h], 1)
        )
    assert set(turns) == {0, 1, 2, 3}


@pytest.mark.parametrize("fit", ["letterbox", "stretch"])
@pytest.mark.parametrize("mosaic", [True, False])
def test_masks_and_boxes_stay_on_their_paint(fit, mosaic):
    records, ious = painted_records(8, ["blob"]), []
    keys = {"dataset.fit": fit, "dataset.mosaic": mosaic, "dataset.mask_layout": "planes"}
    train = {"zoom_out": 0.5, "iou_crop": 0.8, "rot90": 0.5, "zoom_range": [0.6, 2], **KEEP_ALL}
    index = from_records(records, names_of(records))
    batch = joined(local_batches(index, task_config("segment", keys=keys, **train), epochs=2))
    boxes = joined(local_batches(index, task_config("detect", keys=keys, **train), epochs=2))
    for sample, row in batch.mask().nonzero().tolist():
        class_id = batch.classes()[sample, row]
        paint = paint_of(batch.images[sample]) == class_id.item()
        if paint.sum() > 500:
            ious.append(iou(batch.masks[sample, row].numpy() > 0, paint))
            (corners,) = boxes.corners()[sample, boxes.classes()[sample] == class_id].tolist()
            x0, y0, x1, y1 = np.round(np.add(corners, [-3, -3, 3, 3])).clip(0).astype(int)
            assert paint[y0:y1, x0:x1].sum() > 0.98 * paint.sum()
    assert len(ious) > 10 and min(ious) > 0.9


def test_a_zoom_range_replaces_the_scale(data):
    index = open_index(data)
    zooms = np.ravel([plan.zoom for plan in plans(index, config(zoom_range=[0.1, 2]), 100)])
    assert 0.1 <= zooms.min() < 0.12 and 1.98 < zooms.max() <= 2 and abs(zooms.mean() - 1.05) < 0.06
    ranged, scaled = (one_epoch(data, config(**keys)) for keys in ({"zoom_range": [0.5, 1.5]}, {}))
    assert torch.equal(ranged.labels, scaled.labels)


@pytest.mark.parametrize("train", [{"iou_crop": 1}, {"zoom_range": [3, 3]}], ids=str)
def test_what_is_enlarged_keeps_the_detail_of_its_file(tmp_path, train):
    stripes = np.tile(np.uint8([0] * 5 + [255] * 5), (240, 24))  # 1.3 px at the output's size.
    write(tmp_path / "images/a.png", np.dstack([stripes] * 3))
    write(tmp_path / "labels/a.txt", ROW)
    batch = joined(local_batches(tmp_path, config(32, LONE, **STILL, **train), 30, batch_size=1))
    assert batch.images.float().std(dim=(1, 2, 3)).max() > 60  # A shrunk copy would give 32.


def test_what_is_shrunk_does_not_alias(tmp_path, device):
    noise = np.random.default_rng(0).integers(0, 256, (64, 64, 3), np.uint8)
    write(tmp_path / "images/a.png", noise)
    write(tmp_path / "labels/a.txt", ROW)
    cfg = config(64, LONE, **STILL, zoom_range=[0.125, 0.125], **KEEP_ALL)
    actual = one_epoch(tmp_path, cfg, device, batch_size=1).images[0, :, 28:36, 28:36]
    errors = actual.permute(1, 2, 0).numpy() - noise.reshape(8, 8, 8, 8, 3).mean(axis=(1, 3))
    assert errors.std() < 3  # One sample for each pixel would give 36.


@pytest.mark.parametrize("channels", [1, 3])
def test_the_renderers_agree_on_everything_at_once(data, assert_renderers_agree, channels):
    train = {"photometric": 0.8, "zoom_out": 0.5, "iou_crop": 0.8, "rot90": 0.5, "degrees": 10}
    keys = {"model.input_channels": channels, "dataset.fit": "stretch", "dataset.fill": 30}
    cfg = config(40, keys, **train, mixup=0.5, cutmix=0.5, cutout=0.3, **KEEP_ALL)
    assert_renderers_agree(data, cfg)


def test_the_last_epochs_only_flip_and_stretch(data):
    with Loader(data, "training-detr", device="cpu", batch_size=8) as loader:
        loader.set_epoch(71)
        strong, plain = joined(loader), joined(loader)
    expected = one_epoch(data, "training-detr", mode="test").images

    def is_plain(batch):
        pairs = zip(batch.images, expected[batch.indices])
        return [min((a - b).abs().max(), (a.flip(2) - b).abs().max()) < 0.005 for a, b in pairs]

    assert all(is_plain(plain)) and sum(is_plain(strong)) <= 1
    assert plain.images.dtype == torch.float32 and plain.images.shape == (8, 3, 640, 640)


@pytest.mark.slow
def test_boxes_are_distributed_as_torchvisions(data):
    tv_tensors = pytest.importorskip("torchvision.tv_tensors")
    from torchvision.transforms import v2

    index, cfg = open_index(data), detr("dataset.train.close_mosaic", 0)
    our_epochs, their_epochs = 400, 50  # Ours are far cheaper, so they keep the noise low.
    planned, recipe = plans(index, cfg, our_epochs), recipe_of(cfg)
    ours = np.concatenate([labels_for(samples, index, recipe).kept.boxes for samples in planned])
    steps = [v2.RandomZoomOut(), v2.RandomApply([v2.RandomIoUCrop()], 0.8), v2.Resize((64, 64))]
    pipeline, theirs = v2.Compose([*steps, v2.SanitizeBoundingBoxes(1, labels_getter=None)]), []
    torch.manual_seed(0)
    for _, i in np.ndindex(their_epochs, len(index)):
        width, height = index.image_wh[i].tolist()
        centres, sides = np.hsplit(index.boxes(i)[:, 1:] * np.float32([width, height] * 2), 2)
        corners = np.hstack([centres - sides / 2, centres + sides / 2])
        boxes = tv_tensors.BoundingBoxes(corners, format="XYXY", canvas_size=(height, width))
        image = tv_tensors.Image(torch.zeros(1, height, width, dtype=torch.uint8))
        theirs.append(pipeline(image, boxes)[1].numpy() / 64)
    near, far = np.hsplit(np.concatenate(theirs), 2)
    assert abs((len(ours) / our_epochs) / (len(near) / their_epochs) - 1) < 0.04
    for our_sides, other in zip(ours[:, 2:].T, (far - near).T):
        np.testing.assert_allclose(
            *(np.percentile(x, [10, 50, 90]) for x in (our_sides, other)), rtol=0.12
        )
