"""Looking at a loader and its batches by hand."""

import errno
import io
import pydoc
from unittest.mock import patch

import numpy as np
import pytest
import torch
from PIL import Image

from tests.helpers import assert_same, config, joined, one_epoch, write_dataset
from tests.plan.painted import painted_records, task_config, write_coco
from yolo_data import Batch, DataError, Loader


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    return write_dataset(tmp_path_factory.mktemp("data"), 10)


def add_noise(image, labels, rng):
    return image ^ rng.integers(0, 8, image.shape, np.uint8), labels[1:]


@pytest.mark.parametrize(
    ("keys", "arguments"),
    [
        ({"dataset.train.mixup": 0.5, "dataset.train.block_size": 8}, {}),
        ({"dataset.tile_size": 64}, {"augment": add_noise}),
        ({"training.epochs": 3, "dataset.train.close_mosaic": 1}, {}),
        ({"model.uint_io": False}, {"mode": "test"}),
    ],
)
def test_a_sample_is_the_one_that_its_image_leads_in_this_epoch(data, keys, arguments):
    with Loader(data, config(keys=keys), device="cpu", batch_size=1, **arguments) as loader:
        loader.set_epoch(2)
        samples = [loader.sample(i) for i in range(len(loader.index))]
        epoch = joined(loader)
        assert_same(joined(samples[i] for i in epoch.indices), epoch)
        assert loader.sample(-1).indices.item() == len(samples) - 1
        with pytest.raises(IndexError):
            loader.sample(len(samples))


def test_an_image_without_weight_leads_no_sample(data):
    loader = Loader(data, config(), image_weights=[0] + [1] * 9)
    with loader, pytest.raises(DataError, match="image 0 leads no sample"):
        loader.sample(0)


def test_cfg_shows_the_settings_and_makes_the_same_loader(data):
    with Loader(data, config(48, {"training.epochs": 9}, close_mosaic=2), device="cpu") as loader:
        assert "image_size: 48" in str(loader.cfg) and loader.cfg.training.epochs == 9
        with pytest.raises(AttributeError):
            loader.cfg.model.image_size = 32
        assert Loader(data, loader.cfg).state_dict() == loader.state_dict()
        assert repr(loader).startswith(
            "<Loader of 3 batches of 4 samples, at step 0 of epoch 0: train mode, detect, 3x48x48"
        )


def test_a_batch_draws_itself_and_prints_its_shapes(tmp_path):
    batch = one_epoch(write_coco(tmp_path, painted_records(4)), task_config("segment", 64))
    assert repr(batch).startswith("TrainBatch(images=uint8[4, 3, 64, 64], labels=float32[4, 24, 5]")
    assert "masks=int16" in repr(batch) and "classes()" in pydoc.render_doc(type(batch))
    shown = np.asarray(Image.open(io.BytesIO(batch._repr_png_())))
    assert np.array_equal(shown, batch.draw()) and shown.shape == (134, 134, 3)
    is_same = (shown[:64, :64] == batch.images[0].permute(1, 2, 0).numpy()).all(axis=2)
    assert 0.2 < is_same.mean() < 0.99
    with pytest.raises(DataError, match="names must list"):
        batch.draw(["a"])
    fillers = batch.replace(indices=torch.full((4,), -1))
    assert fillers._repr_png_() is None
    with pytest.raises(DataError, match="only fillers"):
        fillers.draw()


def test_a_rebuilt_batch_keeps_its_classes(data):
    batch = one_epoch(data, config(keys={"dataset.fit": "stretch"}))
    dark = batch.replace(images=batch.images // 2)
    assert dark.fit == "stretch" and dark.images.max() < 128
    for rebuilt in (dark, Batch.of(*batch, mode="train")):
        assert torch.equal(rebuilt.classes(), batch.classes())
    assert Batch.of(*batch, mode="val").first_class == 0


def test_a_batch_of_loose_tensors_takes_its_form_and_task_from_the_config(tmp_path):
    cfg = task_config("segment", keys={"dataset.fit": "stretch"})
    batch = one_epoch(write_coco(tmp_path, painted_records(4)), cfg, mode="test")
    rebuilt = Batch.of(*batch, mode="test", cfg=cfg)
    assert type(rebuilt) is type(batch) and rebuilt.fit == "stretch"
    with pytest.raises(DataError, match=r"sizes, indices\. There are 5"):
        Batch.of(*batch, mode="test")


def test_a_sample_waits_for_storage_as_long_as_the_config_says(data):
    loader = Loader(data, config(keys={"dataset.storage_timeout": 0.05}))
    failure = {"side_effect": OSError(errno.EIO, "I/O error")}
    expected = pytest.raises(DataError, match=r"after trying for 0\.05 s")
    with expected, patch("os.open", **failure), patch("builtins.open", **failure):
        loader.sample(0)
