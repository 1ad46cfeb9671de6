"""Scores beside those of pycocotools, of the LVIS API and of a plain oracle for oriented boxes."""

import copy
import json
import pickle

import numpy as np
import pytest
import torch

from tests.detect.oracles import plain_rotated_iou, plain_shared_area
from tests.helpers import config, texture, write
from yolo_data import DataError, DataWarning, Loader, from_records, mix, open_index
from yolo_data.detect import Evaluator
from yolo_data.detect.evaluation.geometry import corners_of, touching_pairs
from yolo_data.export import export

pytest.importorskip("faster_coco_eval")
COCO = pytest.importorskip("pycocotools.coco").COCO
COCOeval = pytest.importorskip("pycocotools.cocoeval").COCOeval
mask_tools = pytest.importorskip("pycocotools.mask")

SIDE = 256  # Of images and of batches. As a power of two, it leaves whole pixels exact.
PICTURE = texture(SIDE, SIDE)
CATEGORY_IDS = (2, 3, 17, 40, 90)  # The last has no object.
KEYPOINTS = 17


def evaluated(data, detect, task="detect", keys=None):
    """`detect` takes an image's position, and gives its rows or a dict like torchvision's."""
    cfg = config(SIDE, {"dataset.task": task, **(keys or {})})
    evaluator = Evaluator(data, cfg)
    with Loader(data, cfg, mode="test", device="cpu") as loader:
        for batch in loader:
            found = [detect(image) for image in batch.indices.tolist() if image >= 0]
            as_given = [each if isinstance(each, dict) else torch.tensor(each) for each in found]
            evaluator.add(batch, as_given, source="torchvision")
    return evaluator


def random_box(rng):
    """On a coarse grid, many overlaps are equal, or lie exactly on a threshold."""
    w, h = 4 * rng.integers(2, rng.choice([9, 20, 44]), 2)
    return [int(v) for v in (4 * rng.integers(3, 16), 4 * rng.integers(3, 16), w, h)]


def outline_in(box):
    x, y, w, h = box
    return [x, y, x + w, y, x + w, y + h / 2, x + w / 2, y + h, x, y + h]


def pose_in(box):
    shares = np.random.default_rng(0).integers(0, 9, (KEYPOINTS, 2)) / 8
    return box[:2] + shares * box[2:]


def random_set(root, rng, crowd_share=0.15):
    """Return a COCO file's content, and COCO's results in the order of the images' names."""
    categories = [{"id": n, "name": f"thing {n}"} for n in CATEGORY_IDS]
    content, results = {"images": [], "categories": categories, "annotations": []}, []
    for number, image_id in enumerate(rng.permutation(200)[:10].tolist()):
        write(root / f"val2017/{number}.jpg", np.roll(PICTURE, number, 0))
        entry = {"id": image_id, "file_name": f"{number}.jpg", "width": SIDE, "height": SIDE}
        content["images"].append(entry)
        found = []
        for _ in range(number % 5 * 4):
            box, category = random_box(rng), int(rng.choice(CATEGORY_IDS[:-1], p=[0.7, *[0.1] * 3]))
            is_crowd = int(rng.random() < crowd_share)
            seen = (rng.random(KEYPOINTS) < 0.7) & (rng.random() < 0.8) & (not is_crowd)
            keypoints = np.column_stack([pose_in(box), np.full(KEYPOINTS, 2)]) * seen[:, None]
            content["annotations"].append(
                {
                    "id": len(content["annotations"]) + 1,
                    "image_id": image_id,
                    "category_id": category,
                    "bbox": box,
                    "iscrowd": is_crowd,
                    "area": box[2] * box[3] * 7 / 8,
                    "segmentation": [outline_in(box)],
                    "keypoints": keypoints.ravel().tolist(),
                    "num_keypoints": int(seen.sum()),
                }
            )
            for _ in range(rng.integers(4)):
                found.append((category, (box + 2 * rng.integers(-2, 3, 4)).tolist()))
        found += [(int(rng.choice(CATEGORY_IDS)), random_box(rng)) for _ in range(6)]
        results.append(
            [
                {"image_id": image_id, "category_id": c, "bbox": b, "score": rng.integers(8) / 8}
                for c, b in (found if number not in (0, 3) else [])
            ]
        )
    return content, results


def save(root, content, name="instances_val2017.json"):
    return str(write(root / "annotations" / name, json.dumps(content)))


def runs_of(box):
    return mask_tools.frPyObjects([outline_in(box)], SIDE, SIDE)[0]


def as_torchvision(results, kind="bbox"):
    boxes = torch.tensor([each["bbox"] for each in results]).reshape(-1, 4).float()
    found = {
        "boxes": torch.cat([boxes[:, :2], boxes[:, :2] + boxes[:, 2:]], 1),
        "labels": torch.tensor([CATEGORY_IDS.index(each["category_id"]) + 1 for each in results]),
        "scores": torch.tensor([each["score"] for each in results]),
    }
    if kind == "segm":
        masks = [mask_tools.decode(runs_of(each["bbox"])) for each in results]
        found["masks"] = torch.tensor(np.reshape(masks, (-1, SIDE, SIDE))).bool()
    if kind == "keypoints":
        poses = [pose_in(each["bbox"]) for each in results]
        found["keypoints"] = torch.tensor(np.reshape(poses, (-1, KEYPOINTS, 2))).float()
    return found


def for_peers(results, kind="bbox"):
    """A result with a box is sorted by the area of that, so the other kinds have none."""
    flat = copy.deepcopy([each for of_image in results for each in of_image])
    for each in flat:
        if kind == "segm":
            each["segmentation"] = runs_of(each.pop("bbox"))
        if kind == "keypoints":
            pose = np.column_stack([pose_in(each.pop("bbox")), np.ones(KEYPOINTS)])
            each["keypoints"] = pose.ravel().tolist()
    return flat


def finished(evaluation):
    evaluation.evaluate()
    evaluation.accumulate()
    evaluation.summarize()
    return evaluation


def close_to(expected):
    return pytest.approx(expected, abs=1e-6, nan_ok=True)


def assert_equal_to_pycocotools(scores, theirs, printed, names):
    assert 0.02 < scores.map < 0.9
    assert scores.summary.splitlines()[:-1] == [x for x in printed.splitlines() if "Average" in x]
    precision = theirs.eval["precision"][..., -1]
    assert scores[:2] == close_to(tuple(theirs.stats[:2]))
    by_size = theirs.stats[3 : 3 + len(scores.by_size)]
    assert list(scores.by_size.values()) == close_to(np.where(by_size < 0, np.nan, by_size))
    by_class = dict(zip(names, precision[..., 0].mean((0, 1))))
    assert scores.by_class == close_to({name: ap for name, ap in by_class.items() if ap >= 0})


@pytest.mark.filterwarnings("ignore:__array__", "ignore::yolo_data.DataWarning")
@pytest.mark.parametrize(
    ("task", "kind", "seed"),
    [
        *(("detect", "bbox", seed) for seed in range(6)),
        *(("segment", "segm", seed) for seed in range(2)),
        *(("pose", "keypoints", seed) for seed in range(3)),
    ],
)
def test_scores_equal_those_of_pycocotools(tmp_path, capsys, task, kind, seed):
    content, results = random_set(tmp_path, np.random.default_rng(seed))
    file = save(tmp_path, content)
    truth = COCO(file)
    theirs = finished(COCOeval(truth, truth.loadRes(for_peers(results, kind)), kind))
    printed = capsys.readouterr().out
    evaluator = evaluated(file, lambda image: as_torchvision(results[image], kind), task)
    scores = evaluator.coco_scores(kind)
    assert_equal_to_pycocotools(scores, theirs, printed, [f"thing {n}" for n in CATEGORY_IDS])
    assert (scores.rules, scores.max_detections) == ("coco", 20 if task == "pose" else 100)
    assert vars(pickle.loads(pickle.dumps(scores))).keys() == vars(scores).keys()

    theirs.params.maxDets = [3]
    theirs.evaluate()
    theirs.accumulate()
    precision = theirs.eval["precision"][..., 0, 0]
    assert evaluator.coco_scores(kind, 3).map == close_to(precision[precision >= 0].mean())


def as_lvis(content, rng):
    for category, letter in zip(content["categories"], "fcrcr"):
        category["frequency"] = letter
    for entry in content["images"]:
        present = {a["category_id"] for a in content["annotations"] if a["image_id"] == entry["id"]}
        chosen = {n for n in CATEGORY_IDS if rng.random() < 0.5}
        entry["neg_category_ids"] = sorted(chosen - present)
        entry["not_exhaustive_category_ids"] = sorted(chosen & present)
    return content


@pytest.mark.filterwarnings("ignore::yolo_data.DataWarning")
@pytest.mark.parametrize("seed", range(4))
def test_scores_equal_those_of_the_lvis_api(tmp_path, monkeypatch, seed):
    lvis, rng = pytest.importorskip("lvis"), np.random.default_rng(seed)
    monkeypatch.setitem(vars(np), "float", float)  # It still uses that name.
    content, results = random_set(tmp_path, rng, crowd_share=0)
    results[4] += [  # More than count in one image, though not in one class.
        {**results[4][0], "bbox": random_box(rng), "category_id": n, "score": 0.5}
        for n in CATEGORY_IDS * 62
    ]
    results[2].append({**results[2][0], "bbox": [8, 8, 0, 8], "score": 1})
    file = save(tmp_path, as_lvis(content, rng))
    theirs = finished(lvis.LVISEval(file, for_peers(results), "bbox")).results
    scores = evaluated(file, lambda image: as_torchvision(results[image])).coco_scores()
    ours = [*scores[:2], *scores.by_size.values(), *scores.by_frequency.values()]
    expected = np.array([theirs[f"AP{end}"] for end in ("", "50", *"smlrcf")])
    assert ours == close_to(np.where(expected < 0, np.nan, expected)) and 0.02 < scores.map < 0.9
    assert (scores.rules, scores.max_detections) == ("lvis", 300)
    assert f"maxDets=300 ] = {theirs['AR@300']:.3f}" in scores.summary


def test_lvis_classes_that_are_merged_count_only_where_each_was_searched_for(tmp_path):
    lists = [([], []), ([2], []), ([2], [1])]
    images = [
        {"id": n, "file_name": f"{n}.jpg", "neg_category_ids": a, "not_exhaustive_category_ids": b}
        for n, (a, b) in enumerate(lists)
    ]
    boxes = [{"id": n, "image_id": n, "category_id": 1, "bbox": [8, 8, 32, 32]} for n in range(3)]
    categories = [{"id": 1, "name": "cat", "frequency": "r"}, {"id": 2, "name": "dog"}]
    for n in range(3):
        write(tmp_path / f"val2017/{n}.jpg", np.roll(PICTURE, n, 0))
    file = save(tmp_path, {"images": images, "annotations": boxes, "categories": categories})
    pets = open_index(file, "val").select(classes={"cat": "pet", "dog": "pet"})
    rows = [[99, 99, 130, 130, 0.9, 0], [8, 8, 40, 40, 0.5, 0]]
    figures = [evaluated(pets.select(images=[n]), lambda _: rows).coco_scores() for n in range(3)]
    assert [scores.map for scores in figures] == close_to([1, 0.5, 1])
    assert figures[0].by_frequency["rare"] == close_to(1)


class RotatedEval(COCOeval):
    def computeIoU(self, image_id, category_id):  # noqa: N802
        def overlap(ours, theirs):
            if theirs["iscrowd"] and not theirs["difficult"]:
                return plain_shared_area(ours["rotated"], theirs["rotated"]) / ours["area"]
            return plain_rotated_iou(ours["rotated"], theirs["rotated"])

        found = sorted(self._dts[image_id, category_id], key=lambda each: -each["score"])
        true = self._gts[image_id, category_id]
        return np.array([[overlap(ours, theirs) for theirs in true] for ours in found])


def rotated_coco(items):
    coco = COCO()
    coco.dataset = {
        "images": [{"id": n} for n in range(8)],
        "categories": [{"id": n} for n in range(4)],
        "annotations": [
            {**item, "id": n, "area": item["rotated"][2] * item["rotated"][3]}
            for n, item in enumerate(items, 1)
        ],
    }
    coco.createIndex()
    return coco


@pytest.mark.parametrize("seed", range(3))
def test_oriented_scores_equal_those_of_a_plain_oracle(capsys, seed):
    rng, records, true, found = np.random.default_rng(seed), [], [], []
    for image in range(8):
        count = image % 4 * 4
        boxes = rng.uniform([90, 90, 15, 8, -2], [166, 166, 130, 100, 2], (count, 5))
        classes, sorts = rng.choice([0, 3], count).tolist(), rng.choice(3, count, p=[0.7, 0.2, 0.1])
        boxes[sorts == 2, 4] = 0
        corners = corners_of(boxes)
        records.append(
            {
                "image": np.roll(PICTURE, image, 0),
                "classes": classes,
                "boxes": np.hstack([corners.min(1), corners.max(1)]),
                "polygons": list(corners),
                "difficult": sorts == 1,
                "iscrowd": sorts == 2,
            }
        )
        for box, class_id, sort in zip(boxes, classes, sorts):
            ids = {"image_id": image, "category_id": class_id}
            true.append({**ids, "rotated": box, "iscrowd": sort > 0, "difficult": sort == 1})
            for _ in range(rng.integers(4) if image != 5 else 0):
                moved = np.float32(box + rng.uniform(-1, 1, 5) * [4, 4, 5, 5, 0.25]).tolist()
                other = {"category_id": 1} if rng.random() < 0.1 else {}
                found.append({**ids, **other, "rotated": moved, "score": rng.integers(8) / 8})

    def detect(image):
        rows = [
            [*x["rotated"], x["score"], x["category_id"]] for x in found if x["image_id"] == image
        ]
        return np.reshape(rows, (-1, 7))

    theirs = finished(RotatedEval(rotated_coco(true), rotated_coco(found), "bbox"))
    printed = capsys.readouterr().out
    evaluator = evaluated(from_records(records, list("abcd")), detect, "obb")
    assert_equal_to_pycocotools(evaluator.coco_scores(), theirs, printed, "abcd")
    for image, rows in evaluator.detections().items():
        expected = detect(image)
        np.testing.assert_allclose(rows, expected[np.argsort(-expected[:, 5], kind="stable")], 1e-5)


def write_dota(root, rows, size=(SIDE, SIDE)):
    write(root / "images/a.png", texture(*size))
    lines = [f"{' '.join(map(str, corners_of(box).ravel()))} {rest}\n" for box, rest in rows]
    write(root / "labelTxt/a.txt", "".join(lines))
    return root


@pytest.mark.filterwarnings("ignore::yolo_data.DataWarning")
def test_a_batchs_oriented_boxes_score_one_and_turned_ones_nothing(tmp_path):
    rods = [([100, 90, 120, 16, 0.8], "ship 0"), ([380, 60, 140, 20, 0.3], "ship 0")]  # One is cut.
    data, cfg = write_dota(tmp_path, rods, (400, 230)), config(160, {"dataset.task": "obb"})
    with Loader(data, cfg, mode="test", device="cpu") as loader:
        (batch,) = loader
    evaluator = Evaluator(data, cfg)
    for turn, expected in ((0, 1), (np.pi / 2, 0), (np.pi, 1)):
        rows = torch.cat([batch.oriented[0, :2], torch.tensor([[0.9, 0]] * 2)], 1)
        rows[:, 4] += turn
        evaluator.add(batch, [rows])
        assert evaluator.coco_scores().map == close_to(expected)
        assert float(evaluator.table().split()[-1]) == pytest.approx(expected, abs=0.01)
    evaluator.save_results(tmp_path / "r.json")
    first = json.loads((tmp_path / "r.json").read_text())[0]
    assert first["oriented"] == pytest.approx([100, 90, 120, 16, 0.8 + np.pi], abs=0.05)

    evaluator.add(batch, [torch.cat([batch.corners()[0, :2], rows[:, 5:]], 1)])
    with pytest.raises(DataError, match="pass kind='bbox'"):
        evaluator.coco_scores()
    assert evaluator.coco_scores("bbox").map > 0.5
    with pytest.raises(DataError, match="six finite numbers"):
        evaluator.add(batch, [rows * torch.tensor([1, 1, 1, 1, torch.inf, 1, 1])])
    with pytest.raises(DataError, match=r"dataset\.task: obb"):
        evaluated(data, lambda _: rows.numpy())


def test_of_two_crossed_objects_with_one_box_only_the_marked_one_is_difficult(tmp_path):
    rising, falling = [100, 100, 120, 16, np.pi / 4], [100, 100, 120, 16, -np.pi / 4]
    data = write_dota(tmp_path, [(rising, "ship 0"), (falling, "ship 2")])
    for box, expected in ((rising, 1), (falling, 0)):
        scores = evaluated(data, lambda _, box=box: [[*box, 1, 0]], "obb").coco_scores()
        assert (scores.map, scores.rules) == (close_to(expected), "coco+difficult")


def write_voc(root, flags_by_image):
    for number, flags in enumerate(flags_by_image):
        write(root / f"JPEGImages/{number}.jpg", np.roll(PICTURE, number, 0))
        objects = "".join(
            f"<object><name>{name}</name><difficult>{flag}</difficult><bndbox><xmin>{50 * n}</xmin>"
            f"<ymin>9</ymin><xmax>{50 * n + 40}</xmax><ymax>49</ymax></bndbox></object>"
            for n, (name, flag) in enumerate(zip(("ant", "bee", "bee"), flags))
        )
        write(root / f"Annotations/{number}.xml", f"<annotation>{objects}</annotation>")
    return root


def test_difficult_objects_are_neither_missed_nor_found_wrongly(tmp_path):
    data = write_voc(tmp_path / "voc", [(0, 1, 0), (1, 0, 1)])
    for index in (open_index(data), open_index(data)):  # The second comes from the cache.
        assert len(index.box_rows) == 6  # They are trained on.
        bees = index.select(classes=["bee"], images=[1, 0])
        easy, hard = [[50, 9, 90, 49], [100, 9, 140, 49]], [[100, 9, 140, 49], [50, 9, 90, 49]]

        def finding(image, extra=(), easy=easy):
            return [[*easy[image % 2], 0.5, 0], *([*box, 0.9, 0] for box in extra)]

        for chosen in (bees, mix([bees, bees])):
            assert evaluated(chosen, finding).coco_scores().map == close_to(1)
        twice = evaluated(bees, lambda n, hard=hard: finding(n, [hard[n]] * 2))
        assert twice.coco_scores().map == close_to(1)
        assert twice.table().split()[-5:] == ["2", "1.00000", "1.00000", "0.99500", "0.99500"]
    small_part = evaluated(bees, lambda n: finding(n, [np.add(hard[n], [0, 0, -30, -30])]))
    assert small_part.coco_scores().map == close_to(0.5)  # Unlike in a crowd, it is false.
    with pytest.raises(DataError, match="marked as difficult"):
        evaluated(index.select(classes=["ant"], images=[1]), finding).coco_scores()


def test_a_flag_that_every_object_has_means_nothing(tmp_path):
    scores = evaluated(
        write_voc(tmp_path, [(1, 1)]), lambda _: [[0, 9, 40, 49, 1, 0]]
    ).coco_scores()
    assert (scores.by_class, scores.rules) == (close_to({"ant": 1, "bee": 0}), "coco")


def labelme_with_a_region(root):
    write(root / "a.jpg", PICTURE)
    shapes = [
        {"label": label, "shape_type": "rectangle", "points": [[x, 0], [x + 64, 64]]}
        for label, x in (("ant", 0), ("__ignore__", 96), ("_background_", 192))
    ]
    write(root / "a.json", json.dumps({"shapes": shapes, "imagePath": "a.jpg"}))
    return root


def hugging_face_with_a_crowd(root):
    write(root / "val/a.jpg", PICTURE)
    objects = {"bbox": [[0, 0, 64, 64], [96, 0, 64, 64]], "category": [0, 0], "iscrowd": [0, 1]}
    write(root / "val/metadata.jsonl", json.dumps({"file_name": "a.jpg", "objects": objects}))
    return open_index(root, "val", {"dataset.box_format": "xywh"})


def records_with_a_region(_):
    boxes = [[0, 0, 64, 64], [96, 0, 160, 64]]
    record = {"image": PICTURE, "boxes": boxes, "classes": [0, -1], "ignore": [0, 1]}
    return from_records([record], ["ant"])


@pytest.mark.parametrize(
    "source", [labelme_with_a_region, hugging_face_with_a_crowd, records_with_a_region]
)
def test_detections_in_a_region_to_ignore_are_not_false(tmp_path, source):
    data = source(tmp_path)
    for left, expected in ((100, 1), (200, 1 / 3)):
        rows = [[0, 0, 64, 64, 0.5, 0], [left, 0, left + 9, 9, 1, 0], [left, 9, left + 9, 30, 1, 0]]
        assert evaluated(data, lambda _, rows=rows: rows).coco_scores().map == close_to(expected)


def random_lvis(root):
    content, _ = random_set(root, np.random.default_rng(0), crowd_share=0)
    return open_index(save(root, as_lvis(content, np.random.default_rng(0))), "val")


@pytest.mark.parametrize(
    ("source", "loss"),
    [
        (lambda root: open_index(write_voc(root, [(0, 1, 0), (1, 0, 1)])), "difficult flag of 3"),
        (lambda root: open_index(labelme_with_a_region(root)), "ignored regions"),
        (random_lvis, "LVIS's lists"),
    ],
)
def test_an_export_is_scored_as_its_source_or_says_why_not(tmp_path, source, loss):
    def scored(data):
        def detect(image):
            boxes = index.boxes(image)[::2]
            corners = SIDE * (
                np.tile(boxes[:, 1:3], 2) + np.tile(boxes[:, 3:], 2) * [-1, -1, 1, 1] / 2
            )
            rows = np.column_stack([corners, np.full(len(boxes), 0.5 + image / 99), boxes[:, 0]])
            return np.vstack([rows, [100, 5, 110, 15, 0.9, 0]])

        scores = evaluated(data, detect).coco_scores()
        return {"map": scores.map, scores.rules: 1, **scores.by_frequency}

    index = source(tmp_path / "source")
    for form in ("coco", "shards"):
        export({"val": index}, tmp_path / form, form)
        assert scored(tmp_path / form) == close_to(scored(index))
    with pytest.warns(DataWarning, match=loss):
        export({"val": index}, tmp_path / "yolo", "yolo", boxes_only=True)
    assert scored(tmp_path / "yolo")["map"] != close_to(scored(index)["map"])


def test_the_limit_is_raised_to_the_objects_of_the_fullest_image():
    boxes = [[x, y, x + 12, y + 12] for x in range(0, 240, 16) for y in range(0, 160, 16)]
    index = from_records([{"image": PICTURE, "boxes": boxes, "classes": [0] * 150}], ["ant"])
    evaluator = evaluated(index, lambda _: [[*box, 1, 0] for box in boxes])
    scores = evaluator.coco_scores()
    assert (scores.map, scores.max_detections) == (close_to(1), 150)
    assert "Rules: coco. At most 150 detections" in scores.summary.splitlines()[-1]
    assert evaluator.coco_scores(max_detections=100).map == close_to(67 / 101)
    for wrong in (0, 2.5, [0.1]):
        with pytest.raises(DataError, match="max_detections must be a whole number"):
            evaluator.coco_scores("bbox", wrong)


def test_a_file_beside_the_labels_counts_only_where_it_agrees_with_them(tmp_path):
    content = {"images": [], "annotations": [], "categories": [{"id": 7, "name": "ant"}]}
    for n in range(2):
        write(tmp_path / f"images/val2017/{n}.jpg", np.roll(PICTURE, n, 0))
        write(tmp_path / f"labels/val2017/{n}.txt", "0 0.25 0.25 0.25 0.25\n")
        content["images"].append({"id": n, "file_name": f"{n}.jpg"})
        for box, is_crowd in (([32, 32, 64, 64], 0), ([128, 128, 99, 99], 1)):
            ids = {"id": len(content["annotations"]), "image_id": n, "category_id": 7}
            content["annotations"].append({**ids, "bbox": box, "iscrowd": is_crowd, "area": 900})
    write(tmp_path / "data.yaml", "val: images/val2017\nnames: [ant]\n")
    rows = [[32, 32, 96, 96, 0.5, 0], [130, 130, 150, 150, 0.9, 0]]
    file = save(tmp_path, content)
    evaluator = evaluated(tmp_path, lambda _: rows)
    assert evaluator.coco_scores().by_size["small"] == close_to(1) and evaluator.origin == file

    for shift in (0.5, 30):
        content["annotations"][0]["bbox"][0] += shift
        save(tmp_path, content)
        evaluator = evaluated(tmp_path, lambda _: rows)
        assert evaluator.coco_scores().map == close_to(2 / 3)
        assert "1 image where" in evaluator.origin

    content["annotations"].append({**content["annotations"][2], "bbox": [9, 150, 30, 30]})
    save(tmp_path, content)
    evaluator = evaluated(tmp_path, lambda _: rows[:1])
    assert evaluator.coco_scores().map == close_to(1) and file not in evaluator.origin
    save(tmp_path, content, "chosen.json")
    chosen = evaluated(
        tmp_path, lambda _: rows[:1], keys={"dataset.test.annotation": "chosen.json"}
    )
    assert chosen.coco_scores().map < 0.4


@pytest.mark.parametrize("has_outlines", [False, True])
@pytest.mark.parametrize("placeholder", [1, 0.02, SIDE**2])
def test_an_area_that_the_shape_cannot_have_is_replaced(tmp_path, placeholder, has_outlines):
    content, results = random_set(tmp_path, np.random.default_rng(0), crowd_share=0)
    content["annotations"] = [each for each in content["annotations"] if each["num_keypoints"]]
    for each in content["annotations"]:
        if not has_outlines:
            each["segmentation"], each["area"] = [], 0.53 * each["bbox"][2] * each["bbox"][3]

    def scored():
        file = save(tmp_path, content)
        evaluator = evaluated(file, lambda n: as_torchvision(results[n], "keypoints"), "pose")
        return evaluator.coco_scores("keypoints").map

    expected = scored()
    for each in content["annotations"]:
        each["area"] = placeholder
    with pytest.warns(DataWarning, match=f"{len(content['annotations'])} objects an area that"):
        assert scored() == close_to(expected)
    if not has_outlines:
        for each in content["annotations"]:
            del each["area"]
        assert scored() == close_to(expected)


def test_touching_pairs_are_those_of_a_comparison_of_all():
    rng = np.random.default_rng(0)
    for counts in ((0, 5), (5, 0), (200, 150)):
        a, b = (np.sort(rng.integers(0, 30, (n, 2, 2)), 1).reshape(n, 4) for n in counts)
        a_keys, b_keys = (rng.integers(0, 3, n) for n in counts)
        touch = ((a[:, None, :2] <= b[:, 2:]) & (a[:, None, 2:] >= b[:, :2])).all(2)
        expected = np.argwhere(touch & (a_keys[:, None] == b_keys)).tolist()
        assert sorted(map(list, zip(*touching_pairs(a, a_keys, b, b_keys)))) == expected


@pytest.mark.filterwarnings("ignore::yolo_data.DataWarning")
@pytest.mark.parametrize("size", [(400, 230), (230, 690)])
def test_a_stretched_batchs_oriented_boxes_score_one(tmp_path, size):
    boxes = np.random.default_rng(0).uniform([90, 90, 40, 20, -2], [140, 140, 110, 90, 2], (20, 5))
    data = write_dota(tmp_path, [(box, "ship 0") for box in boxes], size)
    cfg = config(160, {"dataset.task": "obb", "dataset.fit": "stretch"})
    with Loader(data, cfg, mode="test", device="cpu") as loader:
        (batch,) = loader
    evaluator = Evaluator(data, cfg)
    rows = torch.cat([batch.oriented[0, :20], torch.tensor([[0.9, 0]] * 20)], 1)
    short_side_first = rows[:, [0, 1, 3, 2, 4, 5, 6]] + torch.tensor([0, 0, 0, 0, np.pi / 2, 0, 0])
    for same_boxes in (rows, short_side_first):
        evaluator.add(batch, [same_boxes])
        assert evaluator.coco_scores().map == close_to(1)


@pytest.mark.filterwarnings("ignore::yolo_data.DataWarning")
@pytest.mark.parametrize("source", ["coco", "records"])
@pytest.mark.parametrize("task", ["segment", "obb"])
@pytest.mark.parametrize(("choice", "of_the_first_alone"), [("box", 51 / 101), ("drop", 1)])
def test_objects_without_an_outline_are_scored_as_they_are_loaded(
    tmp_path, source, task, choice, of_the_first_alone
):
    boxes, outline = [[8, 8, 64, 32], [128, 8, 64, 32]], [8, 8, 72, 8, 72, 40, 8, 40]
    if source == "coco":
        write(tmp_path / "val2017/0.jpg", PICTURE)
        objects = [{"id": n, "image_id": 0, "category_id": 1, "bbox": boxes[n]} for n in range(2)]
        objects[0]["segmentation"] = [outline]
        images, categories = [{"id": 0, "file_name": "0.jpg"}], [{"id": 1, "name": "ant"}]
        data = save(tmp_path, {"images": images, "annotations": objects, "categories": categories})
    else:
        corners = [[x, y, x + w, y + h] for x, y, w, h in boxes]
        record = {"boxes": corners, "classes": [0, 0], "polygons": [[outline], []]}
        data = from_records([{"image": PICTURE, **record}], ["ant"])
    keys = {"dataset.task": task, "dataset.missing_outlines": choice, "dataset.mask_ratio": 1}
    with Loader(data, config(SIDE, keys), mode="test", device="cpu") as loader:
        (batch,) = loader
    evaluator, loaded = Evaluator(data, config(SIDE, keys)), int(batch.mask()[0].sum())
    for count, expected in ((loaded, 1), (1, of_the_first_alone)):
        labels = torch.tensor([[0.9, 0]] * count)
        if task == "obb":
            evaluator.add(batch, [torch.cat([batch.oriented[0, :count], labels], 1)])
        else:
            rows = torch.cat([batch.corners()[0, :count], labels], 1)
            evaluator.add(batch, [rows], masks=batch.instance_masks()[:, :count])
        assert evaluator.coco_scores("obb" if task == "obb" else "segm").map == close_to(expected)


def test_names_that_differ_only_in_case_are_two_classes():
    boxes = {"a": [0, 0, 32, 32], "A": [64, 0, 96, 32], "Dot": [128, 0, 160, 32]}
    record = {"image": PICTURE, "boxes": list(boxes.values()), "classes": [0, 1, 2]}
    index, names = from_records([record], list(boxes)), ["dot", "A", "a"]
    evaluator = Evaluator(index, config(SIDE), names=names)
    rows = [[*box, 1, number] for number, box in enumerate(reversed(boxes.values()))]
    with Loader(index, config(SIDE), mode="test", device="cpu") as loader:
        evaluator.add(next(iter(loader)), [torch.tensor(rows)])
    assert evaluator.coco_scores().map == close_to(1)
