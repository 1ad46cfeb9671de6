"""Rows of YOLO label files."""

import random

import numpy as np
import pytest

from yolo_data.index.notes import Kind
from yolo_data.reading.discovery.manifest import LabelRules
from yolo_data.reading.formats.yolo import parse_labels

BOX = (1, 0.5, 0.25, 0.3, 0.125)
RULES = LabelRules(names=("a", "b"))


@pytest.mark.parametrize(
    "text",
    [
        "1 0.5 0.25 0.3 0.125",
        "\n\n\ufeff1\t0.5  0.25 0.3 0.125 \n\n",
        "1.0e+00 .5 +.25 3e-1 0.1250",
        "1,0.5,0.25,0.3,0.125",
        "1, 0.5, 0.25, 0.3, 0.125,,\n,,,,",
        "1 0.5,0.25,0.3,0.125",
        "1;0.5;0.25;0.3;0.125",
        "1;0,5;0,25;0,3;0,125",
        "1,0 0,5 0,25 0,3 0,125",
        "1 0.35 0.1875 0.65 0.2 0.5 0.3125",
    ],
)
def test_a_row_is_read_however_it_is_spelt(text):
    labels = parse_labels(text, "a.txt", RULES)
    np.testing.assert_allclose([*labels.boxes], [BOX])
    assert not labels.notes


@pytest.mark.parametrize(
    ("row", "kind"),
    [
        ("class x y w h", Kind.NOT_NUMBERS),
        ("# a comment", Kind.NOT_NUMBERS),
        ("1 nan 0.5 0.1 0.1", Kind.NOT_NUMBERS),
        ("1,,0.5,0.5,0.1,0.1", Kind.NOT_NUMBERS),
        ("traffic light 0.5 0.5 0.1 0.1", Kind.NAMED_CLASS),
        ("1.5 0.5 0.5 0.1 0.1", Kind.BAD_CLASS),
        ("-1 0.5 0.5 0.1 0.1", Kind.BAD_CLASS),
        ("2 0.5 0.5 0.1 0.1", Kind.BAD_CLASS),
        ("1 0.5 0.5 0.1", Kind.VALUE_COUNT),
        ("1 0.5 0.5 0.1 0.1 0.5 0.5 2", Kind.VALUE_COUNT),
        ("1 320 240 64 48", Kind.PIXEL_VALUES),
        ("1,0,5,0,5,0,3,0,3", Kind.PIXEL_VALUES),
        ("1 0.5 0.5 0 0.1", Kind.NO_AREA),
        ("1 0.5 0.5 -0.1 0.1", Kind.SWAPPED_CORNERS),
        ("1 1.5 0.5 0.1 0.1", Kind.NO_AREA),
        ("1 0.50 0.25 0.3 0.125", Kind.REPEATED_BOX),
    ],
)
def test_a_bad_row_is_dropped_with_a_note_and_its_neighbours_stay(row, kind):
    labels = parse_labels(f"1 0.5 0.25 0.3 0.125\n{row}\n0 0.5 0.5 1 1", "a.txt", RULES)
    assert [*labels.boxes] == [BOX, (0, 0.5, 0.5, 1, 1)]
    assert [(note.kind, note.location) for note in labels.notes] == [(kind, "a.txt:2")]


@pytest.mark.parametrize(
    ("row", "box", "kinds"),
    [
        ("1 0.5 0.25 0.3 0.125 0.93", BOX, [Kind.EXTRA_COLUMNS]),
        ("1 0.5 0.25 0.3 0.125 0.93 17", BOX, [Kind.EXTRA_COLUMNS]),
        ("0 0.0999995 0.5 0.2 1", (0, 0.09999975, 0.5, 0.1999995, 1), []),
        ("0 0.937 0.5 0.2 1", (0, 0.9185, 0.5, 0.163, 1), [Kind.CLIPPED]),
    ],
)
def test_an_untidy_row_is_kept(row, box, kinds):
    labels = parse_labels(row, "a.txt", RULES)
    np.testing.assert_allclose([*labels.boxes], [box], rtol=1e-9)
    assert [note.kind for note in labels.notes] == kinds


def test_track_id_1_is_not_taken_for_a_triangle_beside_higher_ids():
    labels = parse_labels("1 .5 .25 .3 .125 .9 1.0\n0 .5 .5 1 1 .9 2\n0 0 0 .5 0 .5 .9", "", RULES)
    assert [*labels.boxes][:2] == [BOX, (0, 0.5, 0.5, 1, 1)]
    assert [note.line for note in labels.notes] == [1, 2] and labels.polygon_count == 1


def test_kpt_shape_tells_a_pose_from_a_polygon():
    row = "1 0.5 0.25 0.3 0.125 0.4 0.2 0.6 0.3"
    assert parse_labels(row, "", LabelRules(pose_length=9)).boxes == [BOX]
    assert parse_labels(row, "", LabelRules()).polygon_count == 1


@pytest.mark.parametrize("seed", range(10))
def test_any_row_is_either_a_valid_box_or_noted(seed):
    rng = random.Random(seed)
    words = [
        "0",
        "1",
        "0.5",
        "0,5",
        ".25",
        "1e-60",
        "1e308",
        "-1e308",
        "-0.1",
        "inf",
        "x",
        "\0",
        "٣",
    ]
    for _ in range(2000):
        values = rng.choices(words, [9] * 5 + [1] * 8, k=rng.choice([1, 5, 5, 5, 6, 7, 9]))
        labels = parse_labels(rng.choice([" ", ",", ";", "\t", ", "]).join(values), "", RULES)
        assert labels.boxes or labels.notes
        for class_id, cx, cy, w, h in np.float32([*labels.boxes]):
            assert class_id in (0, 1) and w > 0 and h > 0
            assert max(abs(cx - 0.5) + w / 2, abs(cy - 0.5) + h / 2) <= 0.5 + 1e-6
