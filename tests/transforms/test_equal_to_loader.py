"""The Loader's one pass makes the same sample as a chain of transforms in OpenCV and numpy."""

from unittest import mock

import numpy as np
import pytest
from PIL import Image

from tests import oracle
from tests.helpers import config, one_epoch, write_dataset
from yolo_data import open_index
from yolo_data.transforms import (
    HSV,
    HorizontalFlip,
    Mosaic,
    RandomPerspective,
    ResizeImage,
    VerticalFlip,
)

SIZE = 96
WARP = {"degrees": 20, "translate": 0.1, "scale": 0.4, "shear": 5, "perspective": 0.001}
GAINS = {"hsv_h_gain": 0.05, "hsv_s_gain": 0.7, "hsv_v_gain": 0.4}
# Mosaic has no jitter, and RandomPerspective has these limits for boxes.
AS_IN_THE_TRANSFORMS = {"mosaic_jitter": 0, "max_box_aspect": 20, "min_box_visible": 0.2}


def transformed(index, sample):
    """Make one of the oracle's samples with the transform classes, from its random numbers."""
    (layer,) = sample.layers
    pairs = [(Image.open(index.path(image)), index.boxes(image)) for image in layer.image_ids]
    pair = Mosaic(SIZE, 3)([ResizeImage(SIZE)(pair) for pair in pairs])
    with mock.patch.object(np.random, "uniform", side_effect=[layer.warp[None], sample.colour]):
        pair = RandomPerspective(**WARP, border_to_remove=(SIZE, SIZE))(pair)
        pair = HSV(*GAINS.values())(pair)
    if layer.flip_x:
        pair = HorizontalFlip()(pair)
    if layer.flip_y:
        pair = VerticalFlip()(pair)
    return pair


@pytest.mark.parametrize("seed", range(5))
def test_an_augmented_sample_is_the_same_from_the_loader_and_the_transforms(tmp_path, device, seed):
    index = open_index(write_dataset(tmp_path, 8, sides=(SIZE, 2 * SIZE), seed=seed))
    cfg = config(SIZE, **WARP, **GAINS, **AS_IN_THE_TRANSFORMS, flipud=0.5)
    batch, samples = one_epoch(index, cfg, device, seed=seed), oracle.first_epoch(index, cfg, seed)
    assert any(sample.layers[0].flip_x for sample in samples) and batch.mask().sum() > 20

    for number, sample in enumerate(samples):
        image, labels = transformed(index, sample)
        rows = batch.labels[number][batch.mask()[number]].numpy()
        np.testing.assert_array_equal(rows[:, 0] - batch.first_class, labels[:, 0])
        np.testing.assert_allclose(rows[:, 1:] * SIZE, labels[:, 1:] * SIZE, rtol=0, atol=1e-4)

        errors = np.abs(batch.images[number].permute(1, 2, 0).numpy() - np.asarray(image, float))
        assert errors.mean() < 1.5
        # At a cell's edge OpenCV blends two images, and the Loader does not. And a hue gain jumps
        # at pure red, where the transforms' rounding to 8 bits can choose the other side.
        _, is_inside_cells = sample.pixels()
        assert is_inside_cells.mean() > 0.95
        assert errors[is_inside_cells].mean() < 0.7  # OpenCV 4 rounds positions to 1/32 px.
        assert (errors[is_inside_cells] > 3).mean() < 0.003
