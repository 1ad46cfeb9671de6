"""Shrinking by area, against OpenCV and against plain sums."""

import cv2
import numpy as np
import pytest

from tests.helpers import texture
from yolo_data.pixels.shrink import shrink


@pytest.mark.parametrize("seed", range(20))
def test_shrinking_matches_opencv(seed):
    rng = np.random.default_rng(seed)
    source_wh = rng.integers(1, 300, 2)
    width, height = rng.integers(1, source_wh + 1).tolist()
    source = texture(*source_wh.tolist(), seed)[..., : 3 if seed % 2 else 1].copy()
    out = np.empty((height, width, source.shape[2]), np.uint8)
    shrink(source, *map(float, source_wh), out)
    expected = np.atleast_3d(cv2.resize(source, (width, height), interpolation=cv2.INTER_AREA))
    assert np.abs(out.astype(int) - expected).max() <= 1


@pytest.mark.parametrize("dtype", [np.uint8, np.uint16])
@pytest.mark.parametrize("channels", [1, 2, 3, 4, 5, 9, 17])
def test_shrinking_averages_the_area_under_each_pixel(channels, dtype):
    def shares(extent, old_length, length):
        edges, old = np.arange(length + 1)[:, None] * extent / length, np.arange(old_length)
        overlaps = np.minimum(edges[1:], old + 1) - np.maximum(edges[:-1], old)
        return overlaps.clip(0) * length / extent

    rng = np.random.default_rng(channels)
    for factor in (1, 2, 3, None, None, None):
        width, height = rng.integers(1, 40, 2).tolist()
        extent_x, extent_y = (side * (factor or rng.uniform(1, 5)) for side in (width, height))
        shape = (int(np.ceil(extent_y)), int(np.ceil(extent_x)), channels)
        source = rng.integers(0, np.iinfo(dtype).max, shape, dtype, endpoint=True)
        out = np.empty((height, width, channels), dtype)
        shrink(source, float(extent_x), float(extent_y), out)
        down, across = shares(extent_y, shape[0], height), shares(extent_x, shape[1], width)
        expected = np.einsum("yv,vuc,xu->yxc", down, source, across, optimize=True)
        assert np.abs(out - expected).max() < 0.52
