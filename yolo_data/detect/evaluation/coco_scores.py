"""Average precision and recall, by the rules of the dataset's own benchmark."""

from __future__ import annotations

from types import MappingProxyType
from typing import Any, Iterator, Mapping, NamedTuple, Sequence

import numpy as np

from yolo_data.detect.evaluation.curves import Candidates, coco_library, curves_of
from yolo_data.detect.evaluation.objects import Detected, pair_keys, positions_of_each
from yolo_data.detect.evaluation.overlaps import Pairs, measure_for, overlapping_pairs
from yolo_data.detect.evaluation.truth import Truth
from yolo_data.errors import DataError
from yolo_data.index.parts import ANY_CLASS
from yolo_data.reading.formats.coco.ground_truth import FREQUENCIES

_AREAS = {"all": (0, 1e10), "small": (0, 32**2), "medium": (32**2, 96**2), "large": (96**2, 1e10)}
_THRESHOLDS = {"0.50:0.95": slice(None), "0.50": slice(0, 1), "0.75": slice(5, 6)}
_COCO_LIMIT, _KEYPOINT_LIMIT, _LVIS_LIMIT = 100, 20, 300
_SMALLER_LIMITS = (1, 10)  # COCO also gives the recall with so few detections.
_NO_FIGURES: Mapping[str, float] = MappingProxyType({})


class _Headline(NamedTuple):
    map: float
    map50: float
    image_count: int
    summary: str


class CocoScores(_Headline):
    """What `Evaluator.coco_scores` returns. As a tuple, it holds the first four of these.

    Attributes:
        map: The AP over the IoU thresholds 0.50, 0.55, ..., 0.95, and over the classes.
        map50: The same at 0.50 alone.
        image_count: How many images were scored.
        summary: The lines that pycocotools prints, and then the rules and `max_detections`.
        by_class: The AP of each class that has objects to find, by its name.
        by_size: The AP of `"small"`, `"medium"` and `"large"` objects, or NaN if there are none.
        by_frequency: For LVIS, the same for `"rare"`, `"common"` and `"frequent"` classes.
        rules: `"coco"`, `"lvis"`, or `"coco+difficult"` if difficult objects were not counted.
        max_detections: How many detections counted for each image and class. For LVIS, it is for
            each image.
    """

    by_class = by_size = by_frequency = _NO_FIGURES
    rules = "coco"
    max_detections = _COCO_LIMIT


def coco_scores(
    truth: Truth,
    by_image: Mapping[int, Detected],
    kind: str,
    sigmas: np.ndarray | None,
    limit: int | None,
) -> CocoScores:
    limit = limit or _usual_limit(truth, kind)
    images = truth.in_order_of_ids(list(by_image))  # Equal scores count in this order.
    detected = Detected.joined(by_image[image] for image in images)
    ranks = _ranks(detected.images if truth.lvis else pair_keys(detected.images, detected.classes))
    if (ranks >= limit).any():
        detected, ranks = detected.taken(ranks < limit), ranks[ranks < limit]
    sizes = list(_AREAS)
    recalls: dict[int, list[float]] = {}  # Of each class, with fewer detections allowed.
    if kind == "keypoints":
        sizes.remove("small")
    elif not truth.lvis:
        recalls = {smaller: [] for smaller in _SMALLER_LIMITS if smaller < limit}
    classes, curves = [], []
    for class_id, rows, candidates in _candidates_by_class(truth, detected, images, kind, sigmas):
        classes.append(class_id)
        curves.append(curves_of(candidates, [_AREAS[size] for size in sizes]))
        for smaller, by_class in recalls.items():
            is_kept = ranks[rows] < smaller
            if is_kept[candidates.pairs.detections].all():
                recall = curves[-1].recall
            else:
                recall = curves_of(_paired_among(candidates, is_kept), [_AREAS["all"]]).recall
            by_class.append(recall[:, 0].mean())
    if not classes:
        raise DataError(
            f"There is no accuracy, since {truth.origin} gives these images no object that can be "
            f"scored as {kind!r}."
        )
    precision, recall = map(np.array, zip(*curves))  # (classes, thresholds, sizes)
    by_class_id = dict(zip(classes, precision[:, :, 0].mean(1).tolist()))
    by_size = {size: _mean(precision[:, :, sizes.index(size)]) for size in sizes[1:]}
    by_frequency = _by_frequency(by_class_id, truth.lvis.frequencies) if truth.lvis else {}
    lines = [
        *_precision_lines(precision, by_size, by_frequency, limit),
        *(_line("Recall", _mean(by_class), smaller) for smaller, by_class in recalls.items()),
        *_recall_lines(recall, sizes, kind, limit),
        _line_on_rules(truth, kind, limit),
    ]
    mean, at_half = _mean(precision[:, :, 0]), _mean(precision[:, 0, 0])
    scores = CocoScores(mean, at_half, len(images), "\n".join(lines))
    scores.by_class = _by_name(by_class_id, truth)
    scores.by_size, scores.by_frequency = by_size, by_frequency
    scores.rules, scores.max_detections = truth.rules, limit
    return scores


def usual_sigmas(count: int) -> np.ndarray:
    """Return COCO's tolerances for 17 keypoints, and else equal ones that add up to 1."""
    for_people = coco_library().core.cocoeval.Params("keypoints").kpt_oks_sigmas
    return np.asarray(for_people) if count == len(for_people) else np.full(count, 1 / count)


def _usual_limit(truth: Truth, kind: str) -> int:
    if truth.lvis:
        return _LVIS_LIMIT
    most_objects = np.bincount(truth.objects.images[~truth.objects.is_crowd], minlength=1).max()
    return max(int(most_objects), _KEYPOINT_LIMIT if kind == "keypoints" else _COCO_LIMIT)


def _ranks(keys: np.ndarray) -> np.ndarray:
    """Count for each row how many earlier ones have its key."""
    order = np.argsort(keys, kind="stable")
    ranks = np.empty(len(keys), np.int64)
    ranks[order] = np.arange(len(keys)) - np.searchsorted(keys[order], keys[order])
    return ranks


def _candidates_by_class(
    truth: Truth, detected: Detected, images: list[int], kind: str, sigmas: np.ndarray | None
) -> Iterator[tuple[int, np.ndarray, Candidates]]:
    """Yield each class that has objects to find, its rows of `detected`, and its candidates."""
    scored = truth.objects.taken(np.isin(truth.objects.images, images))
    measure = measure_for(kind, scored, detected, truth.image_wh, sigmas)
    objects, pairs = measure.objects, overlapping_pairs(measure, detected)
    areas = np.abs(measure.detected_areas)
    if truth.lvis:  # LVIS's tool also drops a detection that has no area.
        is_excused = truth.lvis.may_be_unlabelled(detected.images, detected.classes)
        areas[is_excused | (areas == 0)] = -1
    is_ignored = ~objects.is_scored
    classes = np.unique(objects.classes[objects.is_scored & (objects.areas >= 0)])
    rank_in_class = np.empty(len(areas), np.int64)
    for class_id, rows, true_rows, pair_rows in zip(
        classes.tolist(),
        positions_of_each(classes, detected.classes),
        positions_of_each(classes, objects.classes),
        positions_of_each(classes, detected.classes[pairs.detections]),
    ):
        rows = rows[np.argsort(-detected.scores[rows], kind="stable")]
        rank_in_class[rows] = np.arange(len(rows))
        paired, touched, overlaps = pairs.taken(pair_rows)
        true_rows = np.union1d(true_rows, touched[objects.classes[touched] == ANY_CLASS])
        in_class = Pairs(rank_in_class[paired], true_rows.searchsorted(touched), overlaps)
        true_areas = objects.areas[true_rows]
        yield class_id, rows, Candidates(areas[rows], true_areas, is_ignored[true_rows], in_class)


def _paired_among(candidates: Candidates, is_kept: np.ndarray) -> Candidates:
    """Keep only those of some detections that are in a pair, since recall depends on no others."""
    pairs = candidates.pairs.taken(is_kept[candidates.pairs.detections])
    kept, positions = np.unique(pairs.detections, return_inverse=True)
    return candidates._replace(
        detected_areas=candidates.detected_areas[kept], pairs=pairs._replace(detections=positions)
    )


def _mean(values: Any) -> float:
    """Return the mean of the values that are not NaN, or NaN if there are none."""
    known = np.asarray(values, np.float64)[~np.isnan(values)]
    return float(known.mean()) if known.size else float("nan")


def _by_frequency(by_class: Mapping[int, float], letters: Mapping[int, str]) -> dict[str, float]:
    return {
        word: _mean([figure for key, figure in by_class.items() if letters.get(key) == letter])
        for letter, word in FREQUENCIES.items()
    }


def _by_name(by_class: Mapping[int, float], truth: Truth) -> dict[str, float]:
    by_name: dict[str, float] = {}
    for class_id, figure in by_class.items():
        name = truth.name_of(class_id)
        by_name[f"{name} ({class_id})" if name in by_name else name] = figure
    return by_name


def _precision_lines(
    precision: np.ndarray, by_size: dict[str, float], by_frequency: dict[str, float], limit: int
) -> Iterator[str]:
    for title, thresholds in _THRESHOLDS.items():
        yield _line("Precision", _mean(precision[:, thresholds, 0]), limit, iou=title)
    for size, figure in by_size.items():
        yield _line("Precision", figure, limit, size=size)
    for word, figure in by_frequency.items():
        yield _line("Precision", figure, limit, classes=word)


def _recall_lines(recall: np.ndarray, sizes: Sequence[str], kind: str, limit: int) -> Iterator[str]:
    titles = list(_THRESHOLDS) if kind == "keypoints" else ["0.50:0.95"]
    for title in titles:
        yield _line("Recall", _mean(recall[:, _THRESHOLDS[title], 0]), limit, iou=title)
    for column, size in enumerate(sizes[1:], 1):
        yield _line("Recall", _mean(recall[:, :, column]), limit, size=size)


def _line(
    word: str,
    figure: float,
    limit: int,
    iou: str = "0.50:0.95",
    size: str = "all",
    classes: str = "",
) -> str:
    """Return a line exactly as pycocotools prints it, since programs parse these."""
    scope = f"classes={classes:>8}" if classes else f"area={size:>6}"
    shown = -1 if np.isnan(figure) else figure
    title = f"Average {word:<10} (A{word[0]})"
    return f" {title} @[ IoU={iou:<9} | {scope} | maxDets={limit:3} ] = {shown:.3f}"


def _line_on_rules(truth: Truth, kind: str, limit: int) -> str:
    scope = "image" if truth.lvis else "image and class"
    return f" Kind: {kind}. Rules: {truth.rules}. At most {limit} detections count per {scope}."
