"""The areas that oriented boxes share, against a plain oracle."""

import numpy as np
import pytest

from tests.detect.oracles import plain_rotated_iou
from yolo_data.detect.evaluation.geometry import areas_of, ious_of, shared_areas, upright_boxes


def rotated_iou(first, second):
    return ious_of(shared_areas(first, second), areas_of(first), areas_of(second))


def random_boxes(rng, count):
    return rng.uniform([0, 0, 1, 1, -4], [30, 20, 40, 15, 4], (count, 5))


def test_rotated_iou_equals_a_plain_oracle():
    rng = np.random.default_rng(0)
    first, second = random_boxes(rng, 300), random_boxes(rng, 300)
    second[:50] = first[:50]
    second[25:75, 4] = first[25:75, 4] + np.pi / 2 * rng.integers(4, size=50)
    expected = list(map(plain_rotated_iou, first, second))
    assert 0 in expected
    np.testing.assert_allclose(rotated_iou(first, second), expected, atol=1e-9)
    far = [1e6, 1e6, 0, 0, 0]
    np.testing.assert_allclose(rotated_iou(first + far, second + far), expected, atol=1e-8)


@pytest.mark.parametrize("sides", [(0, 0), (0, 5), (-4, -4)])
def test_a_box_of_no_size_overlaps_nothing(sides):
    boxes = np.array([[5, 5, 10, 10, 0.3], [5, 5, *sides, 0.1]])
    assert rotated_iou(boxes[[0, 1, 1]], boxes[[1, 0, 1]]).tolist() == [0, 0, 0]


def test_only_what_lies_in_the_window_counts():
    diamond = np.array([[0, 0, 2, 2, np.pi / 4]])
    assert shared_areas(diamond, diamond, np.array([0, 0, 9, 9])) == pytest.approx([1])
    assert upright_boxes(diamond)[0] == pytest.approx(2**0.5 * np.array([-1, -1, 1, 1]))
    assert shared_areas(diamond[:0], diamond[:0]).shape == (0,)
