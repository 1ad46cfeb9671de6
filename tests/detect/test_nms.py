"""Non-maximum suppression, against a loop that takes one box at a time."""

import numpy as np
import pytest
import torch

from yolo_data.detect.yolov4.model import Suppression


def iou(a, b):
    width, height = (max(min(a[k + 2], b[k + 2]) - max(a[k], b[k]), 0) for k in (0, 1))
    areas = sum((box[2] - box[0]) * (box[3] - box[1]) for box in (a, b))
    return width * height / (areas - width * height)


def slow_nms(decoded, rules):
    best = sorted(decoded, key=lambda row: -row[4])[: rules.top_k]
    boxes = [
        [cx - w / 2, cy - h / 2, cx + w / 2, cy + h / 2, objectness * value, class_id]
        for cx, cy, w, h, objectness, *values in best
        for class_id, value in enumerate(values)
        if objectness > rules.score_threshold and objectness * value > rules.score_threshold
    ]
    kept = []
    for box in sorted(boxes, key=lambda box: -box[4]):
        if all(other[5] != box[5] or iou(box, other) <= rules.iou_threshold for other in kept):
            kept.append(box)
    return np.reshape(kept[: rules.max_detections], (-1, 6))


def suppressed(decoded, rules, device="cpu"):
    decoded = torch.as_tensor(decoded, dtype=torch.float32, device=device)
    return [tensor.cpu() for tensor in rules.detections(rules.candidates(decoded))]


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
@pytest.mark.parametrize("seed", range(30))
def test_it_keeps_what_a_slow_loop_keeps(seed, device):
    rng = np.random.default_rng(seed)
    # Crowds round a few objects, some beyond the image's edge, so that most boxes must go.
    objects = np.hstack([rng.uniform(-60, 200, (6, 2)), rng.uniform(20, 300, (6, 2))])
    boxes = objects[rng.integers(6, size=(3, 150))] + rng.uniform(-9, 9, (3, 150, 4))
    chances = rng.uniform(size=(3, 150, 1 + rng.integers(1, 6)))
    decoded = np.concatenate([boxes, chances], -1).astype(np.float32)
    rules = Suppression(
        int(rng.choice([1, 40, 150, 2000])),  # The last is more rows than there are.
        rng.choice([0, 0.001, 0.4, 0.8]),
        rng.choice([0, 0.3, 0.65, 0.9]),
        int(rng.choice([1, 6, 15, 300])),
    )
    rows, counts = suppressed(decoded, rules, device)
    assert rows.shape == (3, rules.max_detections, 6) and counts.dtype == torch.int32
    for padded, count, image in zip(rows, counts, decoded):
        np.testing.assert_allclose(padded[:count], slow_nms(image.tolist(), rules), atol=1e-4)
        assert not padded[count:].any()


def test_a_poor_box_is_found_behind_any_number_of_suppressed_ones():
    decoded = [[9, 9, 4, 4, 0.9, 1]] * 500 + [[50, 9, 4, 4, 0.2, 1]]
    rows, _ = suppressed([decoded], Suppression(2000, 0.1, 0.5, 2))
    assert rows[0, :, 0].tolist() == [7, 48]


def test_both_thresholds_are_strict():
    decoded = [[2, 1, 4, 2, 1, 1], [1, 1, 2, 2, 0.75, 1], [30, 1, 2, 2, 0.5, 0.5]]  # IoU 0.5.
    rows, counts = suppressed([decoded], Suppression(9, 0.25, 0.5, 3))
    assert counts.tolist() == [2] and rows[0, :, 4].tolist() == [1, 0.75, 0]


def test_an_image_with_nothing_in_it_keeps_its_place_with_a_count_of_zero():
    faint, broken, clear = [9, 9, 4, 4, 0.1, 1], [9, np.nan, 4, 4, 1, 1], [9, 9, 4, 4, 1, 1]
    rows, counts = suppressed([[faint], [broken], [clear]], Suppression(9, 0.4, 0.5, 2))
    assert counts.tolist() == [0, 0, 1] and not rows[:2].any()
    assert rows[2, 0].tolist() == [7, 7, 11, 11, 1, 0]
