"""Time the Evaluator beside pycocotools at the size of COCO's val2017, and as the data grows.

The data is synthetic. Each object is detected about three times, and random boxes fill the rest.
The Evaluator is timed from the first `add` to the result, and pycocotools from `loadRes` to
`summarize`. Both have read the true boxes before, and to be compared each runs in a new process.
"""

from __future__ import annotations

import contextlib
import io
import json
import statistics
from functools import partial
from pathlib import Path
from typing import NamedTuple

import cv2
import numpy as np
from harness.options import Parser
from harness.tables import print_heading, print_row, spread
from harness.timing import in_new_process, in_turns, ratios, timed

SIDE, BATCH_SIZE = 640, 32
OBJECTS_PER_DETECTION = 0.074  # As in val2017 with 100 detections per image.
WARM_UP_IMAGES = 4


class Size(NamedTuple):
    images: int
    detections: int  # Per image.
    classes: int


class Run(NamedTuple):
    map: float
    seconds: float
    processor_seconds: float
    peak_mb: float  # Of the whole process, with its imports.


def random_boxes(rng, shape, size: Size) -> np.ndarray:
    """Return rows of x, y, w, h and class. Boxes shrink as an image gets more of them."""
    sides = np.exp(rng.uniform(2.5, 5.8, (*shape, 1)) + rng.uniform(-0.4, 0.4, (*shape, 2)))
    sides *= min((100 / size.detections) ** 0.5, 1)
    shares = 1 / np.arange(1, size.classes + 1)  # The first of 80 has a fifth, and COCO's has more.
    classes = rng.choice(size.classes, (*shape, 1), p=shares / shares.sum())
    return np.concatenate([rng.uniform(size=sides.shape) * (SIDE - sides), sides, classes], -1)


def write_inputs(folder: Path, size: Size) -> Path:
    rng, annotations = np.random.default_rng(0), []
    found = random_boxes(rng, (size.images, size.detections), size)
    scores = rng.uniform(size=(size.images, size.detections, 1)) ** 3
    (folder / "val2017").mkdir(parents=True)
    picture = cv2.imencode(".jpg", np.zeros((SIDE, SIDE), np.uint8))[1].tobytes()
    for image in range(size.images):
        (folder / f"val2017/{image:06}.jpg").write_bytes(picture + str(image).encode())
        count = min(rng.poisson(OBJECTS_PER_DETECTION * size.detections), size.detections // 3)
        true = random_boxes(rng, (count,), size)
        near = true.repeat(3, 0)
        near[:, :4] += rng.normal(0, 0.08, (3 * count, 4)) * np.tile(near[:, 2:4], 2)
        found[image, : 3 * count] = near
        scores[image, : 3 * count : 3] **= 0.1
        for x, y, w, h, class_id in true.tolist():
            ids = {"id": len(annotations) + 1, "image_id": image, "category_id": int(class_id)}
            is_crowd = int(rng.random() < 0.012)
            annotations.append({**ids, "bbox": [x, y, w, h], "area": w * h, "iscrowd": is_crowd})
    corners = np.concatenate([found[..., :2], found[..., :2] + found[..., 2:4]], -1).clip(0, SIDE)
    np.save(folder / "found.npy", np.float32(np.concatenate([corners, scores, found[..., 4:]], -1)))
    content = {
        "info": {},
        "images": [{"id": n, "file_name": f"{n:06}.jpg"} for n in range(size.images)],
        "categories": [{"id": n, "name": f"thing {n}"} for n in range(size.classes)],
        "annotations": annotations,
    }
    (folder / "instances_val2017.json").write_text(json.dumps(content))
    return folder


def run_of(score) -> Run:
    results = []
    timing = timed(lambda: results.append(score()))
    status = dict(line.split(":", 1) for line in Path("/proc/self/status").read_text().splitlines())
    peak_mb = int(status["VmHWM"].split()[0]) / 1000
    return Run(results[0], timing.seconds, timing.processor_seconds, peak_mb)


def ours(folder: Path) -> Run:
    import torch  # Not in the peer's process.

    from yolo_data import Batch, open_index
    from yolo_data.detect import Evaluator

    cfg, found = {"model.image_size": SIDE}, torch.from_numpy(np.load(folder / "found.npy"))
    index = open_index(folder / "instances_val2017.json", "val", verbose=False)

    def batch_of(images: torch.Tensor) -> Batch:
        boxes = [torch.from_numpy(index.boxes(image)) for image in images.tolist()]
        labels = torch.nn.utils.rnn.pad_sequence([*boxes, torch.zeros(1, 5)], True)[:-1]
        pixels = torch.zeros((), dtype=torch.uint8).expand(len(images), 3, SIDE, SIDE)
        sizes = torch.full((len(images), 2), SIDE)
        return Batch.of(pixels, labels, sizes, images, mode="val", cfg=cfg)

    def score(evaluator: Evaluator, batches: list[Batch]) -> float:
        for batch in batches:
            evaluator.add(batch, [found[image] for image in batch.indices.tolist()])
        return evaluator.coco_scores().map

    # Compiled code is loaded once in a process.
    score(Evaluator(index, cfg, verbose=False), [batch_of(torch.arange(WARM_UP_IMAGES))])
    batches = list(map(batch_of, torch.arange(len(index)).split(BATCH_SIZE)))
    return run_of(partial(score, Evaluator(index, cfg, verbose=False), batches))


def theirs(folder: Path) -> Run:
    from pycocotools.coco import COCO
    from pycocotools.cocoeval import COCOeval

    def score() -> float:
        evaluation = COCOeval(truth, truth.loadRes(results), "bbox")
        evaluation.evaluate()
        evaluation.accumulate()
        evaluation.summarize()
        return float(evaluation.stats[0])

    results = [
        {"image_id": image, "category_id": int(c), "bbox": [x, y, x1 - x, y1 - y], "score": s}
        for image, rows in enumerate(np.load(folder / "found.npy"))
        for x, y, x1, y1, s, c in rows.tolist()
    ]
    with contextlib.redirect_stdout(io.StringIO()):
        truth = COCO(str(folder / "instances_val2017.json"))
        return run_of(score)


def versus(options) -> None:
    folder = write_inputs(options.scratch / "versus", Size(options.files, 100, 80))
    scorers = {"yolo_data": ours, "pycocotools": theirs}
    measurements = {name: partial(in_new_process, run, folder) for name, run in scorers.items()}
    runs = in_turns(measurements, options.trials)
    print_heading("Scorer", "mAP", "Seconds", "Processor seconds", "Peak MB with the imports")
    for name, trials in runs.items():
        maps, seconds, processor_seconds, peaks = zip(*trials)
        figures = spread(seconds, ".2f"), spread(processor_seconds, ".2f"), f"{max(peaks):,.0f}"
        print_row(name, f"{maps[0]:.6f}", *figures)
    our_seconds, their_seconds = ([run.seconds for run in trials] for trials in runs.values())
    print(f"\nyolo_data is {spread(ratios(their_seconds, our_seconds), '.1f')} times as fast.\n")


def growth(options) -> None:
    base = Size(options.files // 10, 100, 200)
    crowded = Size(WARM_UP_IMAGES, options.files * 2, 1)
    steps = {
        "Images": (base, base._replace(images=10 * base.images)),
        "Classes": (base, base._replace(classes=10 * base.classes)),
        "Boxes": (base, base._replace(detections=10 * base.detections)),
        "Boxes, in crowded images": (crowded, crowded._replace(detections=10 * crowded.detections)),
    }
    sizes = dict.fromkeys(size for pair in steps.values() for size in pair)
    folders = {
        size: write_inputs(options.scratch / f"size{n}", size) for n, size in enumerate(sizes)
    }
    measurements = {size: partial(ours, path) for size, path in folders.items()}
    runs = in_turns(measurements, options.trials)
    seconds = {
        size: statistics.median(run.processor_seconds for run in runs[size]) for size in sizes
    }
    print_heading("Ten times the", "Images, detections and classes", "Processor seconds", "Factor")
    for name, (small, large) in steps.items():
        times = f"{seconds[small]:.2f} to {seconds[large]:.2f}"
        factor = f"{seconds[large] / seconds[small]:.1f}"
        print_row(name, f"{tuple(small)} to {tuple(large)}", times, factor)


def main() -> None:
    parts = {"versus": versus, "growth": growth}
    parser = Parser(__doc__, parts, takes_data=False, files=5000, trials=3)
    parser.if_tiny(files=10 * WARM_UP_IMAGES)
    with parser.running("faster-coco-eval", "pycocotools") as options:
        for name in options.only:
            parts[name](options)


if __name__ == "__main__":
    main()
