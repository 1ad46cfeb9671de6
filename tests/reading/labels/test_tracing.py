"""A mask's outline is made from its runs, so a mask that claims much costs little."""

import base64
import io
import json
import tracemalloc

import cv2
import numpy as np
import pytest
from PIL import Image

from tests.helpers import texture, write
from yolo_data import open_index
from yolo_data.index.geometry import points_in
from yolo_data.index.notes import Kind
from yolo_data.reading.labels import masks
from yolo_data.reading.labels.masks import outline_of
from yolo_data.reading.labels.object_geometry import ObjectGeometry


def traced_by_opencv(mask):
    """OpenCV follows pixels' centres. At twice the size, each of those is nearest to a corner."""
    doubled = mask.astype(np.uint8).repeat(2, axis=0).repeat(2, axis=1)
    contours, links = cv2.findContours(doubled, cv2.RETR_CCOMP, cv2.CHAIN_APPROX_SIMPLE)
    parts = {}
    for number, contour in enumerate(contours):
        ring = (contour[:, 0] + 1) // 2
        parent = links[0, number, 3]
        ring = ring[(ring != np.roll(ring, 1, axis=0)).any(axis=1)]
        parts.setdefault(number if parent < 0 else parent, []).append(ring)
    return ObjectGeometry.of_polygons(
        masks.join_rings(rings).ravel().tolist() for rings in parts.values()
    )


def lengths_of(pixels):
    changes = np.flatnonzero(np.diff(pixels, prepend=False))
    return np.diff(changes, prepend=0, append=len(pixels)).tolist()


def as_text(lengths):
    text = ""
    for position, length in enumerate(lengths):
        value, has_more = length - (lengths[position - 2] if position > 2 else 0), True
        while has_more:
            bits, value = value & 31, value >> 5
            has_more = value != (-1 if bits & 16 else 0)
            text += chr(48 + bits + (32 if has_more else 0))
    return text


def test_outlines_from_runs_are_those_that_opencv_finds_point_for_point():
    rng = np.random.default_rng(0)
    for number in range(200):
        height, width = rng.integers(1, 30, 2).tolist()
        mask = rng.random((height, width)) < rng.choice([0, 0.1, 0.5, 0.7, 0.95, 1])
        if number % 4 == 0:  # Rings within rings.
            y, x = np.mgrid[:height, :width]
            mask = (np.hypot(y - height / 2, x - width / 2) // 2 % 2 == 0) ^ (mask & (x % 7 == 0))
        expected, by_columns = traced_by_opencv(mask), lengths_of(mask.T.ravel())
        assert masks.trace_mask(mask) == expected
        assert masks.trace_run_lengths([0, 0, *lengths_of(mask.ravel())], width, False) == expected
        for counts in (by_columns, as_text(by_columns)):
            assert outline_of({"size": [height, width], "counts": counts}) == expected


def with_peak_bytes(action):
    tracemalloc.start()
    try:
        return action(), tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()


@pytest.mark.parametrize(
    ("counts", "point_count"), [([0, 8000**2], 4), ([0, *[1, 8000] * 7999, 1], 4 * 8000)]
)
def test_the_memory_for_a_mask_follows_its_runs_and_not_its_size(counts, point_count):
    geometry, peak = with_peak_bytes(lambda: outline_of({"size": [8000, 8000], "counts": counts}))
    points = points_in(geometry.outline)[:-1]
    assert len(points) == point_count and points.max() == 8000 and peak < 20e6


@pytest.mark.parametrize("step", [2, 7])
def test_a_speckled_mask_is_rejected_before_its_holes_are_joined(monkeypatch, step):
    monkeypatch.setattr(masks, "join_rings", None)
    mask = np.ones((999, 999), bool)
    mask[1::step, 1::step] = False
    by_runs = outline_of({"size": [999, 999], "counts": lengths_of(mask.ravel())})
    assert by_runs.faults == masks.trace_mask(mask).faults == (Kind.LARGE_OUTLINE,)


def test_a_png_mask_that_is_far_larger_than_its_image_is_noted(tmp_path):
    def shape(side):
        content = io.BytesIO()
        Image.new("1", (side, side), 1).save(content, "png")
        mask, points = base64.b64encode(content.getvalue()).decode(), [[2, 2], [side, side]]
        return {"label": "pear", "shape_type": "mask", "points": points, "mask": mask}

    write(tmp_path / "a.png", texture(64, 48))
    write(tmp_path / "a.json", json.dumps({"shapes": [*map(shape, range(10, 40)), shape(3000)]}))
    notes = open_index(tmp_path, cfg={"dataset.task": "obb"}).notes
    assert [note.kind for note in notes].count(Kind.LARGE_OUTLINE) == 1


def test_the_bridges_to_many_holes_are_short():
    mesh = np.ones((301, 301), bool)
    mesh[5::10, 5::10] = False
    (polygon,) = masks.trace_polygons(mesh)
    assert np.abs(np.diff(polygon, axis=0)).sum() < 50 * 900
