"""A check counts the boxes that the loader's samples have."""

import numpy as np
import pytest

from tests.helpers import checked, config, recipe_of, texture, write, write_dataset
from yolo_data import Loader, open_index
from yolo_data.check import statistics
from yolo_data.order.share import EpochShare
from yolo_data.plan import Planner
from yolo_data.plan.labels import labels_for


@pytest.fixture
def index(tmp_path):
    """Some images are empty, and some boxes are tiny or thin."""
    rng = np.random.default_rng(0)
    for number in range(9):
        write(tmp_path / f"images/{number}.png", texture(*rng.integers(60, 150, 2).tolist()))
        sides = rng.uniform(0.1, 0.9, (number % 4 * 10, 2)) ** 3
        boxes = np.hstack([rng.uniform(sides / 2, 1 - sides / 2), sides])
        rows = "".join("0 {:.6f} {:.6f} {:.6f} {:.6f}\n".format(*box) for box in boxes)
        write(tmp_path / f"labels/{number}.txt", rows)
    return open_index(tmp_path)


def counts_of_the_loader(index, recipe):
    plan = next(Planner.of(index, recipe, 0).batches(EpochShare(len(index), 1), 0, 0, len(index)))
    labels = labels_for(plan.samples, index, recipe)
    return labels.kept.counts + labels.cut


@pytest.mark.parametrize(
    "train",
    [
        {},
        {"degrees": 40, "shear": 10, "flipud": 0.5, "rot90": 0.5},
        {"mixup": 0.5, "min_box_visible": 0.6, "max_box_aspect": 3},
        {"zoom_out": 0.5},
        {"perspective": 0.001},
        {"cutout": 1.0},
        {"iou_crop": 1.0},
    ],
    ids=str,
)
def test_the_counts_are_those_of_the_loaders_labels(index, train, monkeypatch):
    monkeypatch.setattr(statistics, "_ENOUGH_EPOCHS", 20)
    recipe = recipe_of(config(64, {"model.image_width": 96}, **train))
    counts = statistics.simulated_counts(index, recipe)
    assert len(counts) == 20 * len(index) and counts.any()
    np.testing.assert_array_equal(counts[: len(index)], counts_of_the_loader(index, recipe))


@pytest.mark.parametrize(("enough_boxes", "epochs"), [(1, 1), (1000, 3)])
def test_crowded_images_get_fewer_epochs_but_whole_ones(index, enough_boxes, epochs, monkeypatch):
    assert len(index.box_rows) == 120  # A mosaic shows each box four times an epoch.
    monkeypatch.setattr(statistics, "_ENOUGH_BOXES", enough_boxes)
    assert len(statistics.simulated_counts(index, recipe_of(config()))) == epochs * len(index)


def test_max_bbox_is_what_the_loader_needs(tmp_path, capsys):
    data = write_dataset(tmp_path, 60, sides=(12, 30))
    report = checked(capsys, data, "model.image_size", 32, "dataset.max_bbox_per_scale", 5)
    figures = report["splits"]["train"]["max_bbox"]
    with Loader(data, config(32), batch_size=60) as loader:
        most = max(batch.mask().sum(dim=1).max() for _ in range(300) for batch in loader)
    assert 5 < most == figures["needed"] <= figures["upper_bound"] <= 16
    assert any(f"from 5 to {most}" in warning for warning in report["warnings"])
