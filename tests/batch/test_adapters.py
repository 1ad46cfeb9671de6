"""Batches in the forms of torchvision and Ultralytics, and the hook for a batch transform."""

import threading

import numpy as np
import pytest
import torch

from tests.helpers import assert_same, config, finish, joined, python, write, write_dataset
from tests.training import example, tiny_detector
from yolo_data import Batch, DataError, Loader

IMAGES = 6
OBLONG = {"model.image_width": 96, "model.image_height": 64}


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    folder = write_dataset(tmp_path_factory.mktemp("data"), IMAGES)
    write(folder / "labels/0001.txt", "")
    return folder


def boxes_by_loop(batch):
    """Yield the place, class from 0 and fractional box of each real row of each real sample."""
    for place, (index, rows) in enumerate(zip(batch.indices.tolist(), batch.labels.tolist())):
        for number, *box in rows:
            if index >= 0 and box[2] > 0:
                yield place, int(number) - batch.first_class, box


@pytest.mark.parametrize("mode", ["train", "test"])
@pytest.mark.parametrize("uint_io", [True, False])
@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_both_adapters_match_a_box_by_box_loop(data, device, mode, uint_io):
    keys = {**OBLONG, "model.precision": "single"}
    with Loader(data, config(keys=keys), mode=mode, device=device) as loader:
        levels = [batch.images.cpu() for batch in loader]
    cfg = config(keys={**keys, "model.uint_io": uint_io})
    with Loader(data, cfg, mode=mode, device=device) as loader:
        batches = list(loader)
    for batch, pixels, count in zip(batches, levels, (4, 4 if mode == "train" else 2)):
        places, classes, boxes = map(list, zip(*boxes_by_loop(batch)))
        (images, targets), theirs = batch.to_torchvision(), batch.to_ultralytics()

        assert len(images) == len(targets) == count and images[0].dtype == torch.float32
        assert (torch.stack(images).cpu() * 255 - pixels[:count]).abs().max() <= 0.501
        for place, target in enumerate(targets):
            rows = [row for row, owner in enumerate(places) if owner == place]
            corners = [
                [(cx - w / 2) * 96, (cy - h / 2) * 64, (cx + w / 2) * 96, (cy + h / 2) * 64]
                for cx, cy, w, h in (boxes[row] for row in rows)
            ]
            np.testing.assert_allclose(
                target["boxes"].cpu(), np.reshape(corners, (-1, 4)), atol=1e-4
            )
            assert target["labels"].tolist() == [classes[row] + 1 for row in rows]
            assert target["image_id"] == batch.indices[place]

        assert theirs["img"].dtype == torch.uint8 and len(theirs["img"]) == count
        assert (theirs["img"].cpu().int() - pixels[:count]).abs().float().mean() < 0.01
        assert theirs["batch_idx"].tolist() == places and theirs["bboxes"].tolist() == boxes
        assert theirs["cls"].tolist() == [[number] for number in classes]
        assert theirs["im_file"] == [str(index) for index in batch.indices[:count].tolist()]


def test_adapting_leaves_the_batch_unchanged(data):
    for uint_io in (True, False):
        batch = next(iter(Loader(data, config(keys={"model.uint_io": uint_io}), device="cpu")))
        before = joined([batch])
        batch.to_torchvision(), batch.to_ultralytics()
        assert_same(batch, before)


def test_a_batch_of_fillers_becomes_empty(data):
    (batch,) = Loader(data, config(), mode="test", rank=7, world_size=8, device="cpu")
    assert batch.indices.tolist() == [-1] * 4 and batch.to_torchvision() == ([], [])
    theirs = batch.to_ultralytics()
    assert theirs["img"].shape == (0, 3, 64, 64) and theirs["bboxes"].shape == (0, 4)
    assert theirs["im_file"] == theirs["ori_shape"] == theirs["ratio_pad"] == []


def test_a_box_whose_corners_coincide_is_kept_from_torchvision():
    labels = torch.tensor([[[0, 0.9, 0.5, 1e-9, 0.2], [1, 0.5, 0.5, 0.5, 0.5]]])
    sizes, indices = torch.tensor([[8, 8]]), torch.tensor([0])
    batch = Batch.of(torch.zeros(1, 3, 8, 8), labels, sizes, indices, mode="test")
    (target,) = batch.to_torchvision()[1]
    assert target["labels"].tolist() == [2] and target["boxes"].tolist() == [[2, 2, 6, 6]]


@pytest.mark.slow
@pytest.mark.parametrize("mode", ["train", "test"])  # Test mode has fillers, and an empty image.
def test_a_torchvision_detector_learns_from_the_targets(data, mode):
    torch.manual_seed(0)
    model = tiny_detector(IMAGES, 64)
    optimizer = torch.optim.Adam(model.parameters(), 0.01)
    batches = list(Loader(data, config(), mode=mode, device="cpu"))
    losses = []
    for batch in batches * 8:
        loss = sum(model(*batch.to_torchvision()).values())
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        losses.append(loss.item())
    assert sum(losses[-2:]) < 0.8 * sum(losses[:2])


def test_the_transform_runs_on_the_callers_thread_once_for_each_batch_handed_out(data):
    threads = []

    def transform(batch):
        threads.append(threading.current_thread())
        return {"wrapped": batch}

    results = list(Loader(data, config(), device="cpu", transform=transform))
    assert threads == [threading.current_thread()] * 2
    plain = joined(Loader(data, config(), device="cpu"))
    assert_same(joined(result["wrapped"] for result in results), plain)
    with pytest.raises(DataError, match="transform must be a function"):
        Loader(data, config(), transform=[transform])


def test_the_v2_example_moves_boxes_with_pixels_and_keeps_the_shapes(tmp_path):
    pytest.importorskip("torchvision.tv_tensors")
    script = example("torchvision_transform")
    picture = np.zeros((64, 96, 3), np.uint8)
    picture[8:24, 6:30, 0] = picture[40:60, 60:90, 1] = 255  # Class 0 is red, and class 1 green.
    write(tmp_path / "images/0.png", picture)
    rows = [(0, 18 / 96, 16 / 64, 24 / 96, 16 / 64), (1, 75 / 96, 50 / 64, 30 / 96, 20 / 64)]
    write(tmp_path / "labels/0.txt", "\n".join(" ".join(map(str, row)) for row in rows))
    cfg = config(keys={**OBLONG, "dataset.mosaic": False, "dataset.color": False}, data_aug=False)
    torch.manual_seed(0)
    transform = script.per_sample(script.crop_and_blur((64, 96)))
    (batch,) = Loader(tmp_path, cfg, batch_size=32, device="cpu", transform=transform)

    assert batch.images.shape == (32, 3, 64, 96) and batch.labels.shape == (32, 300, 5)
    assert batch.first_class == 1 and {1, 2} <= set(batch.mask().sum(1).tolist())
    assert not batch.labels[~batch.mask()].any() and (batch.mask().int().diff() <= 0).all()
    for place, row in batch.mask().nonzero().tolist():
        ys, xs = (batch.images[place, batch.classes()[place, row]] > 80).nonzero(as_tuple=True)
        drawn = torch.stack([xs.min(), ys.min(), xs.max() + 1, ys.max() + 1])
        assert (drawn - batch.corners()[place, row]).abs().max() < 2


def test_the_v2_example_loses_no_box_to_rounding_at_the_edge():
    pytest.importorskip("torchvision.tv_tensors")
    script = example("torchvision_transform")
    torch.manual_seed(0)
    sides = 0.8 + 0.2 * torch.rand(64, 20, 2)  # Each box reaches the bottom right corner.
    labels = torch.cat([torch.zeros(64, 20, 1), 1 - sides / 2, sides], -1)
    sizes, indices = torch.ones(64, 2), torch.arange(64)
    batch = Batch.of(torch.zeros(64, 3, 50, 70), labels, sizes, indices, mode="test")
    assert script.per_sample(script.crop_and_blur((50, 70)))(batch).mask().all()


@pytest.mark.slow
@pytest.mark.usefixtures("offline_ultralytics")
def test_ultralytics_takes_the_batches(data, tmp_path):
    status, _, errors = finish(python("-m", "tests.batch.ultralytics_checks", data, tmp_path))
    assert status == 0, errors
