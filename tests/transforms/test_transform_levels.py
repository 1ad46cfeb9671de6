"""The transforms refuse an image whose values they would flatten or clip."""

import numpy as np
import pytest
from PIL import Image

from yolo_data import DataError
from yolo_data.transforms import ResizeImage, ToTensor


def ramp(low, high, dtype):
    return np.tile(np.linspace(low, high, 16), (8, 1)).astype(dtype)


@pytest.mark.parametrize(
    ("low", "high", "dtype"),
    [
        (0, 4095, np.uint16),
        (29000, 30000, np.uint16),
        (0, 100000, np.int32),
        (0, 1, np.float32),
        (-40, 200, np.float32),
    ],
)
def test_a_deep_image_that_would_lose_its_contrast_is_refused(low, high, dtype):
    with pytest.raises(DataError, match=f"from {low} to {high}.*value_range"):
        ResizeImage(16)((Image.fromarray(ramp(low, high, dtype)), []))


@pytest.mark.parametrize(("high", "dtype"), [(65535, np.uint16), (255, np.float32)])
def test_a_deep_image_that_fills_its_range_keeps_it(high, dtype):
    image, _ = ResizeImage(16)((Image.fromarray(ramp(0, high, dtype)), []))
    assert (np.min(image), np.max(image)) == (0, 255)


@pytest.mark.parametrize(("high", "dtype"), [(1, np.float32), (4095, np.int32)])
def test_only_levels_are_divided_by_255(high, dtype):
    pair = ramp(0, high, dtype), []
    with pytest.raises(DataError, match=f"runs to {high}"):
        ToTensor(1, "float")(pair)
    assert ToTensor(1, "uint")(pair)[0].max() == high
