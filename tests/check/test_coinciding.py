"""Finding boxes that nearly coincide."""

from itertools import combinations
from types import SimpleNamespace

import numpy as np
import pytest

from tests.helpers import texture
from yolo_data import from_records
from yolo_data.check import coinciding


def iou(box, other):
    near = np.maximum(box[:2] - box[2:] / 2, other[:2] - other[2:] / 2)
    far = np.minimum(box[:2] + box[2:] / 2, other[:2] + other[2:] / 2)
    shared = np.prod((far - near).clip(0))
    return shared / (np.prod(box[2:]) + np.prod(other[2:]) - shared)


class Boxes(SimpleNamespace):
    def __len__(self):
        return len(self.box_offsets) - 1


@pytest.mark.parametrize("seed", range(10))
def test_every_box_with_a_twin_is_found_and_no_other(seed, monkeypatch):
    monkeypatch.setattr(coinciding, "_IMAGES_PER_CHUNK", 2)
    rng, offsets = np.random.default_rng(seed), np.array([0, 40, 40, 41, 70, 120])
    boxes = rng.uniform(0.1, 0.6, (3, 4))[rng.integers(3, size=120)]
    boxes += rng.normal(0, 0.025, (120, 4)) * np.tile(boxes[:, 2:], 2)
    rows = np.column_stack([rng.integers(2, size=120), boxes])
    expected = {
        (first, second)
        for start, stop in zip(offsets, offsets[1:])
        for first, second in combinations(range(start, stop), 2)
        if rows[first, 0] == rows[second, 0] and iou(boxes[first], boxes[second]) >= 0.9
    }
    pairs = coinciding.coinciding_rows(Boxes(box_rows=rows, box_offsets=offsets, names="ab"))
    assert expected and set(map(tuple, pairs.tolist())) <= expected
    assert set(pairs.ravel()) == set(np.ravel(list(expected)))


def test_crossed_objects_are_two_though_their_boxes_coincide():
    rod = np.array([[10, 14], [14, 10], [50, 46], [46, 50]])
    for other, count in ((rod * [-1, 1] + [60.3, 0], 0), (rod + 0.3, 1)):
        boxes = [[*points.min(axis=0), *points.max(axis=0)] for points in (rod, other)]
        record = {"boxes": boxes, "classes": [0, 0], "polygons": [rod, other]}
        index = from_records([{"image": texture(64, 64), **record}], ["ship"])
        assert len(coinciding.coinciding_boxes(index)) == count
