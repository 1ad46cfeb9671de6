"""Categories that only val has, and images that a COCO file lists under several ids."""

import json

import numpy as np
import pytest
import torch
from PIL import Image

from tests.helpers import config, texture, write
from tests.service.serving import local_batches
from yolo_data import open_index
from yolo_data.detect import Evaluator
from yolo_data.export import export
from yolo_data.index.notes import Kind

pytestmark = pytest.mark.filterwarnings("ignore::yolo_data.DataWarning")
LEFT, RIGHT = [10, 10, 40, 30], [100, 40, 50, 30]


def write_split(folder, split, categories, objects):
    """An object is the id of an entry for the split's one image, a category's id and a box."""
    (folder / split).mkdir(parents=True)
    Image.fromarray(texture(200, 100, len(split))).save(folder / split / "a.png")
    content = {
        "images": [{"id": key, "file_name": "a.png"} for key in sorted({o[0] for o in objects})],
        "categories": [{"id": key, "name": name} for key, name in categories.items()],
        "annotations": [
            dict(zip(("id", "image_id", "category_id", "bbox"), (number, *values)))
            for number, values in enumerate(objects, 1)
        ],
    }
    write(folder / f"annotations/instances_{split}.json", json.dumps(content))


def score(data, found):
    """Score a detector that finds the first objects of the image."""
    evaluator = Evaluator(data, config())
    (batch,) = local_batches(data, config(), mode="test")
    rows = torch.column_stack(
        [batch.corners()[0], torch.ones_like(batch.labels[0, :, 0]), batch.classes()[0]]
    )
    evaluator.add(batch, [rows[:found]])
    return evaluator.coco_scores().map


@pytest.mark.parametrize("form", ["coco", "yolo"])
def test_a_category_that_only_val_has_follows_those_of_train(tmp_path, form):
    pytest.importorskip("pycocotools")
    data = tmp_path / "data"
    write_split(data, "train", {1: "pear", 2: "fig"}, [(1, 1, LEFT)])
    write_split(data, "val", {1: "plum", 2: "pear", 3: "unused"}, [(1, 2, LEFT), (1, 1, RIGHT)])
    train, val = open_index(data, "train"), open_index(data, "val")
    assert (train.names, val.names) == (("pear", "fig"), ("pear", "fig", "plum"))
    assert [note.kind for note in val.notes] == [Kind.NEW_CATEGORY]
    assert (score(data, 1), score(data, 2)) == pytest.approx((0.5, 1))
    export({"train": train, "val": val}, tmp_path / "out", format=form)
    again = open_index(tmp_path / "out", "val")
    assert again.names == val.names and again.boxes(0)[:, 0].tolist() == [0, 2]


def test_an_object_that_two_entries_hold_counts_once(tmp_path):
    pytest.importorskip("pycocotools")
    beside = [14, 10, 40, 30]  # Another object, since the same entry has both.
    objects = [(1, 1, LEFT), (1, 1, beside), (2, 1, [15, 10, 40, 31]), (2, 2, LEFT), (2, 1, RIGHT)]
    objects += [(3, 1, [101, 40, 50, 30]), (3, 1, LEFT)]
    write_split(tmp_path / "data", "val", {1: "pear", 2: "fig"}, objects)
    index = open_index(tmp_path / "data", "val")
    expected = np.array([LEFT, beside, LEFT, RIGHT])
    np.testing.assert_allclose(
        index.boxes(0)[:, 1] * 200, expected[:, 0] + expected[:, 2] / 2, 1e-6
    )
    assert score(tmp_path / "data", 4) == pytest.approx(1)
    export({"val": index}, tmp_path / "out", format="coco")
    written = json.loads((tmp_path / "out/annotations/instances_val.json").read_text())
    assert [item["id"] for item in written["annotations"]] == [1, 2, 4, 5]
