"""Truth, scores and results files, for every format of dataset."""

import json

import numpy as np
import pytest
import torch
from PIL import Image

from tests.detect.helpers import evaluated, results_of, true_boxes
from tests.helpers import config, one_epoch, texture, write, write_dataset
from tests.reading import writers as formats
from yolo_data import DataError, DataWarning
from yolo_data.cli.run.outputs import detection_pictures
from yolo_data.detect import Detections, Evaluator

COCO = pytest.importorskip("pycocotools.coco").COCO
COCOeval = pytest.importorskip("pycocotools.cocoeval").COCOeval


def figures(line):
    return [float(word) for word in line[20:].split()]


def write_coco_set(root, rng, images="val2017"):
    """Write twelve images, with crowds, masks' areas, and ids that are not places."""
    content = {"images": [], "annotations": []}
    content["categories"] = [{"id": n, "name": f"thing {n}"} for n in (1, 2, 13)]
    for number in range(12):
        name, (width, height) = f"{900 - 7 * number:012}", rng.integers(120, 260, 2).tolist()
        write(root / images / f"{name}.jpg", texture(width, height))
        content["images"].append({"id": int(name), "file_name": f"{name}.jpg"})
        rows = ""
        for _ in range(number % 6):
            w, h = (rng.uniform(0.1, 0.9, 2) * (width, height)).tolist()
            x, y = (rng.uniform(size=2) * (width - w, height - h)).tolist()
            category, is_crowd = int(rng.choice([1, 2, 13])), int(rng.random() < 0.2)
            box = {"bbox": [x, y, w, h], "area": w * h / 3, "iscrowd": is_crowd}
            ids = {"id": len(content["annotations"]) + 1, "image_id": int(name)}
            content["annotations"].append({**ids, "category_id": category, **box})
            row = [{1: 0, 2: 1, 13: 11}[category], (x + w / 2) / width, (y + h / 2) / height]
            rows += " ".join(map(str, [*row, w / width, h / height])) * (not is_crowd) + "\n"
        if images != "val2017":
            write(root / "labels/val2017" / f"{name}.txt", rows)
    return write(root / "annotations/instances_val2017.json", json.dumps(content))


def write_graphcore_set(root, rng):
    file = write_coco_set(root, rng, "images/val2017")
    lines = (f"./images/val2017/{path.name}\n" for path in (root / "images/val2017").iterdir())
    write(root / "val2017.txt", "".join(lines))
    return file


@pytest.mark.parametrize("writer", [formats.ultralytics, formats.coco, formats.voc])
def test_true_boxes_score_one_in_every_format(tmp_path, writer):
    writer(tmp_path / "data")  # Its COCO file has text for ids, and gives all annotations one id.
    cfg = config(keys={"model.image_width": 96, "model.image_height": 32})
    evaluator = evaluated(tmp_path / "data", cfg)
    scores = evaluator.coco_scores()
    assert scores[:3] == pytest.approx((1, 1, 2)) and len(scores.summary.splitlines()) == 13
    expected = [
        [x0, y0, x1 - x0, y1 - y0]
        for item in formats.SPLITS["val"]
        for _, x0, y0, x1, y1 in item.boxes
    ]
    results = results_of(evaluator, tmp_path / "r.json")
    np.testing.assert_allclose([result["bbox"] for result in results], expected, atol=2e-3)
    ids = [(result["image_id"], result["category_id"]) for result in results]
    if writer is formats.coco:
        assert ids == [(70, "3"), (69, "3"), (69, "1")]
    else:
        assert ids == [("v 3.v1", 2), ("v 4.v1", 2), ("v 4.v1", 1)]


@pytest.mark.parametrize("name", ["coco-json", "coco128", "bccd"])
def test_true_boxes_score_one_on_public_data(samples, name):
    assert evaluated(samples / name).coco_scores().map == pytest.approx(1)


@pytest.mark.parametrize("writer", [write_coco_set, write_graphcore_set])
def test_scores_are_those_of_pycocotools_on_the_two_files(tmp_path, writer, capsys):
    rng = np.random.default_rng(0)
    annotation_file = writer(tmp_path / "coco", rng)

    def sloppy(batch):
        rows = true_boxes(batch).rows[:, :5].repeat_interleave(3, 1)
        rows[..., :4] += torch.from_numpy(rng.uniform(0, 2, (4, 15, 4)) * [-1, -1, 1, 1])
        rows[..., 4] = torch.from_numpy(rng.uniform(size=(4, 15)))
        rows[:, -4:, :4], rows[:, -4:, 5] = torch.tensor([28.0, 28, 36, 36]), 1  # In some crowds.
        rows[..., 5].clamp_(min=0)
        return Detections(rows, torch.full((4,), 15))

    evaluator = evaluated(tmp_path, detect=sloppy)
    evaluator.save_results(tmp_path / "r.json")
    scores, truth = evaluator.coco_scores(), COCO(str(annotation_file))
    reference = COCOeval(truth, truth.loadRes(str(tmp_path / "r.json")), "bbox")
    reference.evaluate()
    reference.accumulate()
    capsys.readouterr()
    reference.summarize()
    assert scores.summary.splitlines()[:12] == capsys.readouterr().out.splitlines()
    assert scores[:2] == pytest.approx(tuple(reference.stats[:2])) and 0.05 < scores.map < 0.9
    assert evaluator.origin == str(annotation_file)


def test_an_annotation_file_of_other_images_is_set_aside_with_a_warning(tmp_path):
    file = write_graphcore_set(tmp_path / "coco", np.random.default_rng(0))
    content = json.loads(file.read_text())
    write(file, json.dumps({**content, "images": content["images"][1:]}))
    with pytest.warns(DataWarning, match=r"does not list .*900\.jpg.*own labels"):
        evaluator = evaluated(tmp_path)
    assert evaluator.coco_scores().map == pytest.approx(1)
    results = results_of(evaluator, tmp_path / "r.json")
    assert {result["category_id"] for result in results} == {1, 2, 13}
    assert results[0]["image_id"] == 823


def test_ids_stay_with_their_images_when_one_is_unreadable(tmp_path):
    file = write_coco_set(tmp_path / "data", np.random.default_rng(1))
    write(tmp_path / "data/val2017/000000000830.jpg", b"")
    evaluator = evaluated(tmp_path / "data")
    assert evaluator.coco_scores()[:3] == pytest.approx((1, 1, 11))
    truth = COCO(str(file))
    for result in results_of(evaluator, tmp_path / "r.json"):
        own = [box["bbox"] for box in truth.imgToAnns[result["image_id"]]]
        assert np.abs(np.subtract(own, result["bbox"])).max(1).min() < 0.01


def test_boxes_cut_from_the_labels_still_count_as_truth(tmp_path):
    write(write_dataset(tmp_path, 1) / "labels/0000.txt", "0 .3 .3 .4 .4\n0 .8 .8 .2 .2")
    with pytest.warns(DataWarning, match="max_bbox_per_scale"):
        evaluator = evaluated(tmp_path, config(keys={"dataset.max_bbox_per_scale": 1}))
    assert evaluator.coco_scores().map == pytest.approx(51 / 101)
    assert figures(evaluator.table().splitlines()[2])[:4] == [1, 2, 1, 0.5]


def test_an_image_without_detections_shifts_no_other_and_its_boxes_are_missed(tmp_path):
    def blind_to_the_first(batch):
        rows, counts = true_boxes(batch)
        return Detections(rows, counts * (batch.indices != 0))

    evaluator = evaluated(write_dataset(tmp_path, 3), detect=blind_to_the_first)
    assert evaluator.coco_scores().map == pytest.approx(2 / 3)
    recalls = [figures(line)[3] for line in evaluator.table(by_class=True).splitlines()[3:]]
    assert recalls == [0, 1, 1]


def test_finding_nothing_scores_zero_and_still_counts_the_targets(tmp_path):
    formats.coco(tmp_path / "data")
    nothing = Detections(torch.zeros(4, 0, 6), torch.zeros(4, dtype=torch.int32))
    evaluator = evaluated(tmp_path / "data", detect=lambda _: nothing)
    assert evaluator.coco_scores().map == 0 and results_of(evaluator, tmp_path / "r.json") == []
    assert figures(evaluator.table().splitlines()[2]) == [2, 3, 0, 0, 0, 0]


def test_the_table_follows_graphcores_rules_on_a_case_worked_by_hand(tmp_path):
    write(tmp_path / "images/0.png", texture(64, 64))
    rows = [f"0 {20 / 64} {y / 64} {40 / 64} {20 / 64}" for y in (10, 12)] + ["1 .9 .9 .1 .1"]
    write(tmp_path / "labels/0.txt", "\n".join(rows))
    found = [
        [0, 2, 33, 22, 0.05, 0],  # IoU 0.825 with the second box, but too faint for P and R.
        [0, 0, 25, 20, 0.9, 0],  # IoU 0.625 with the first.
        [0, 0, 40, 20, 0.8, 0],  # The first is taken, and it gets no second choice.
        [0, 0, 40, 20, 0.7, 1],  # The wrong class.
    ]
    detections = Detections(torch.tensor([found] * 4), torch.full((4,), 4))
    lines = evaluated(tmp_path, detect=lambda _: detections).table(by_class=True).splitlines()
    assert lines[0] == "EVALUATION" and {len(line) for line in lines[1:]} == {20 + 6 * 12}
    assert lines[1].split() == ["Class", "Images", "Targets", "P", "R", "mAP@.5", "mAP@.5:.95"]
    both = 0.495 + 0.5 * 2 / 3  # At three thresholds. The curve's ends each lose half a step.
    second_only = 0.495 / 3 + 0.005 / 3 + 0.005 / 3  # At four more.
    first_class = [0.5, 0.5, both, (3 * both + 4 * second_only) / 10]
    assert figures(lines[3]) == pytest.approx([1, 2, *first_class], abs=1e-5)
    assert figures(lines[4]) == [1, 1, 0, 0, 0, 0]
    assert figures(lines[2]) == pytest.approx([1, 3, *np.divide(first_class, 2)], abs=1e-5)


def test_a_detectors_classes_are_matched_by_name(tmp_path):
    formats.ultralytics(tmp_path)

    def renumbered(batch):
        rows, counts = true_boxes(batch)
        rows[..., 5] = 3 - rows[..., 5]
        return Detections(rows, counts)

    names = ["N/A", "é", "Big Cat", "<script>"]
    assert evaluated(tmp_path, detect=renumbered, names=names).coco_scores().map == pytest.approx(1)
    with pytest.warns(DataWarning, match="lacks 2 of"):
        evaluator = evaluated(tmp_path, detect=renumbered, names=["N/A", "é", "dog"])
    assert evaluator.coco_scores().map == pytest.approx(0.5)
    with pytest.raises(DataError, match="none of the dataset's classes"):
        Evaluator(tmp_path, names=["dog"])


def test_what_cannot_be_scored_is_refused(tmp_path):
    data, other = write_dataset(tmp_path / "a", 4), write_dataset(tmp_path / "b", 4, seed=1)
    evaluator, batch = Evaluator(data, config()), one_epoch(data, config(), mode="test")
    rows, counts = true_boxes(batch)
    with pytest.raises(DataError, match="no batch has been added"):
        evaluator.coco_scores()
    with pytest.raises(DataError, match=r"must be \(4, n, 6\)"):
        evaluator.add(batch, (rows[..., :5], counts))
    for wrong in (rows * torch.nan, rows[..., [0, 1, 2, 3, 5, 4]] / 2):
        with pytest.raises(DataError, match="six finite numbers"):
            evaluator.add(batch, (wrong, counts))
    for foreign in (one_epoch(data, config()), one_epoch(other, config(), mode="test")):
        with pytest.raises(DataError, match="not from a test-mode loader"):
            evaluator.add(foreign, (rows, counts))
    with pytest.raises(DataError, match="data_aug"):
        Evaluator(data, config(keys={"dataset.test.data_aug": True}))


def test_unlabelled_images_give_results_under_distinct_ids_but_no_score(tmp_path):
    for name in ("a.png", "a.jpg"):
        write(tmp_path / "photos" / name, texture(64, 64))
    found = Detections(
        torch.tensor([[[1, 2, 4, 8, 0.5, 79]]] * 4), torch.ones(4, dtype=torch.int32)
    )
    evaluator = evaluated(tmp_path / "photos", detect=lambda _: found)
    assert results_of(evaluator, tmp_path / "r.json") == [
        {"image_id": name, "category_id": 79, "bbox": [1, 2, 3, 6], "score": 0.5}
        for name in ("a.jpg", "a.png")
    ]
    with pytest.raises(DataError, match="gives these images no box"):
        evaluator.table()


def test_a_plot_shows_each_confident_box_on_the_original(tmp_path):
    write(tmp_path / "0.png", texture(400, 200))
    batch = one_epoch(tmp_path, config(), mode="test")
    rows = torch.tensor([[[16, 24, 48, 40, 0.9, 5], [0, 16, 64, 48, 0.2, 0]]] * 4)
    detections = Detections(rows, torch.full((4,), 2))
    ((image, picture),) = detection_pictures(
        batch, detections, lambda _: Image.new("RGB", (400, 200)), ["cat"], 0.3
    )
    ys, xs = np.nonzero(np.array(picture).any(2)[60:])
    assert (image, xs.min(), xs.max() + 1, ys.max() + 61) == (0, 100, 300, 150)
