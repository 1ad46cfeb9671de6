"""Reading what other libraries' detectors return, and which classes they mean.

No such library is imported.
"""

from __future__ import annotations

import re
from typing import Any, Mapping, NamedTuple, Sequence

import numpy as np
import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence
from torchvision.ops import box_convert

from yolo_data.batch import Batch
from yolo_data.batch.adapters import QueryModel, model_of_output, model_of_type
from yolo_data.batch.framing import letterboxes_for_corners, size_of
from yolo_data.detect.evaluation.geometry import upright_boxes
from yolo_data.errors import DataError, warn
from yolo_data.support.wording import quoted

SOURCES = ("torchvision", "transformers")
_FEWEST_PAIRS = 300  # The best pairs of a query and a class are kept: so many, or one per query.
_CPU = torch.device("cpu")
_BACKGROUND = re.compile(r"[\W_]*(background|bg)?[\W_]*")


class Output(NamedTuple):
    """A batch's detections, in pixels of its images. Those past a sample's count are padding."""

    rows: Tensor  # (B, n, 6): x0, y0, x1, y1, score, and the detector's class, not yet checked
    counts: Tensor  # (B,)
    masks: Tensor | Sequence[Tensor] | None = None  # For each sample, (n, h, w)
    keypoints: Tensor | None = None  # (B, n, K, 2 or 3)
    oriented: Tensor | None = None  # (B, n, 5): cx, cy, w, h, angle. The corners enclose these.


class Classes(NamedTuple):
    """A detector's classes."""

    names: Sequence[str]
    in_dataset: np.ndarray | None  # The dataset's class for each, or -1. None matches by number.

    def to_dataset(self, labels: np.ndarray) -> np.ndarray:
        """Turn the detector's classes into the dataset's, with -1 for those that it lacks."""
        return labels if self.in_dataset is None else self.in_dataset[labels]

    def first_torchvision_label(self) -> int:
        """Return the label of the first name: 0 if it stands for the background, and else 1."""
        if self.in_dataset is None:
            return 1
        first, *others = (name.casefold() for name in self.names)
        if self.in_dataset[0] >= 0 and first not in others:
            return 1
        if _BACKGROUND.fullmatch(first):
            return 0
        if "background" in first:
            raise DataError(
                f"The first of the names, {quoted(self.names[0])}, may be a class or torchvision's "
                "background. Give names as a dict from label to name, whose keys start at 1."
            )
        return 1


class _Sample(NamedTuple):
    """One image's detections. The shapes are as in Output, without the batch's axis."""

    rows: Tensor  # (n, 6), as the user may give them: x0, y0, x1, y1, score, class
    masks: Tensor | None = None
    keypoints: Tensor | None = None
    oriented: Tensor | None = None


def read_output(batch: Batch, given: Any, classes: Classes, source: str | None) -> Output:
    """Read whatever `Evaluator.add` was given as `detections`."""
    if isinstance(given, Mapping) and {"logits", "pred_boxes"} <= given.keys():
        is_unnamed = source is None or source == "transformers"
        model = model_of_output(given) if is_unnamed else model_of_type(str(source))
        return _padded(batch, _from_queries(batch, given, model, len(classes.names)))
    if source not in (None, *SOURCES):
        raise DataError(
            f"source must be {' or '.join(map(repr, SOURCES))}, not {quoted(source)}. A model's "
            "type serves only for raw logits and pred_boxes."
        )
    if not isinstance(given, (list, tuple, Tensor)):
        raise _unknown_form_error(given)
    if len(given) == 2 and isinstance(given[1], Tensor) and given[1].ndim == 1:
        rows, counts = (tensor.detach().cpu() for tensor in given)
        return _from_rows_and_counts(batch, rows, counts)
    _check_length(batch, len(given))
    samples = [_sample(batch, number, each, classes, source) for number, each in enumerate(given)]
    return _padded(batch, samples)


def _from_rows_and_counts(batch: Batch, rows: Tensor, counts: Tensor) -> Output:
    size, oriented = len(batch.indices), None
    if rows.ndim == 3 and rows.shape[2] == 7:
        rows, _, _, oriented = _from_oriented(rows)
    if rows.ndim != 3 or rows.shape[::2] != (size, 6) or counts.shape != (size,):
        raise DataError(
            f"Detections must be ({size}, n, 6) rows and ({size},) counts, "
            f"not {list(rows.shape)} and {list(counts.shape)}."
        )
    return Output(rows, counts, oriented=oriented)


def _sample(
    batch: Batch, sample: int, prediction: Any, classes: Classes, source: str | None
) -> _Sample:
    """Read one image's prediction: rows, a dict, or one of Ultralytics' Results."""
    if isinstance(prediction, Tensor) and prediction.ndim == 2 and prediction.shape[1] == 6:
        return _Sample(prediction)
    if isinstance(prediction, Tensor) and prediction.ndim == 2 and prediction.shape[1] == 7:
        return _from_oriented(prediction)
    if isinstance(prediction, Mapping) and {"boxes", "labels"} <= prediction.keys():
        return _from_dict(batch, sample, prediction, classes, source)
    is_oriented = getattr(prediction, "obb", None) is not None
    if getattr(prediction, "boxes", None) is None and not is_oriented:
        raise _unknown_form_error(prediction)
    if tuple(prediction.orig_shape) != batch.images.shape[-2:]:
        raise DataError(
            f"A result is for an image of {tuple(prediction.orig_shape)}, which is not the "
            "batch's. Predict on batch.images.float() / 255."
        )
    if is_oriented:  # A tracker puts its ids before the last two columns.
        return _from_oriented(torch.as_tensor(prediction.obb.data)[:, [0, 1, 2, 3, 4, -2, -1]])
    return _Sample(
        prediction.boxes.data[:, [0, 1, 2, 3, -2, -1]],
        masks=None if prediction.masks is None else prediction.masks.data,
        keypoints=None if prediction.keypoints is None else prediction.keypoints.data,
    )


def _from_oriented(rows: Tensor) -> _Sample:
    """Read (..., 7) rows of cx, cy, w, h, angle, score and class."""
    oriented, labels = rows.detach().float().cpu().split([5, 2], -1)
    finite = torch.where(oriented.isfinite(), oriented, torch.nan)  # The cosine of inf would warn.
    corners = torch.from_numpy(upright_boxes(finite.numpy())).float()
    return _Sample(torch.cat([corners, labels], -1), oriented=oriented)


def _from_dict(
    batch: Batch,
    sample: int,
    prediction: Mapping[str, Tensor],
    classes: Classes,
    source: str | None,
) -> _Sample:
    """Read a dict of torchvision or of transformers. Only the order of its keys tells which."""
    boxes, labels = prediction["boxes"].detach().float().cpu(), prediction["labels"].cpu()
    if source is None and (next(iter(prediction)) == "scores" or (labels == 0).any()):
        raise DataError(
            "These detections are not as torchvision's detectors give them. Pass "
            "source='transformers' for classes from 0 and pixels of the original images, or "
            "source='torchvision' for classes from 1 and pixels of the batch's images."
        )
    if source == "transformers":
        near, fitted, original = (part[sample] for part in letterboxes_for_corners(batch, _CPU))
        boxes = near + boxes / original * fitted
    else:
        labels = labels - classes.first_torchvision_label()
    scores = prediction.get("scores", torch.ones(len(boxes))).detach().cpu()
    masks = prediction.get("masks")
    if masks is not None and masks.ndim == 4:
        masks = masks[:, 0]
    return _Sample(torch.column_stack([boxes, scores, labels]), masks, prediction.get("keypoints"))


def _from_queries(batch: Batch, given: Any, model: QueryModel, class_count: int) -> list[_Sample]:
    """Read the raw output of a model that was given `batch.to_transformers()`."""
    logits, boxes = (given[key].detach().float().cpu() for key in ("logits", "pred_boxes"))
    _check_length(batch, len(logits))
    if logits.shape[-1] != (class_count + 1 if model.has_softmax else class_count):
        remark = ", of which the last is for no object," if model.has_softmax else ""
        raise DataError(
            f"The model has {logits.shape[-1]} logits{remark} for {class_count} classes. Pass "
            "Evaluator its own names, as in names=model.config.id2label."
        )
    near, fitted, _ = (part[: len(boxes)] for part in letterboxes_for_corners(batch, _CPU))
    frame = fitted if model.obeys_mask else torch.tensor(size_of(batch) * 2)
    all_corners = near + box_convert(boxes, "cxcywh", "xyxy") * frame
    samples = []
    for by_query, corners in zip(logits, all_corners):
        if model.has_softmax:
            scores, classes = by_query.softmax(-1)[:, :-1].max(-1)
            queries = torch.arange(len(by_query))
        else:
            count = min(by_query.numel(), max(len(by_query), _FEWEST_PAIRS))
            scores, pairs = by_query.sigmoid().flatten().topk(count)
            queries, classes = pairs // class_count, pairs % class_count
        samples.append(_Sample(torch.column_stack([corners[queries], scores, classes])))
    return samples


def _padded(batch: Batch, samples: list[_Sample]) -> Output:
    """Stack the samples, with an empty one for each filler of the batch."""
    samples = samples + [_Sample(torch.zeros(0, 6))] * (len(batch.indices) - len(samples))
    counts = [len(sample.rows) for sample in samples]
    keypoints = _with_gaps_filled([sample.keypoints for sample in samples])
    oriented = _with_gaps_filled([sample.oriented for sample in samples])
    if oriented and [len(boxes) for boxes in oriented] != counts:
        raise DataError("Some images have oriented detections, and others have upright ones.")
    rows = [sample.rows.detach().float().cpu() for sample in samples]
    output = _from_rows_and_counts(
        batch, pad_sequence(rows, batch_first=True), torch.tensor(counts)
    )
    return output._replace(
        masks=_with_gaps_filled([sample.masks for sample in samples]),
        keypoints=pad_sequence(keypoints, batch_first=True) if keypoints else None,
        oriented=pad_sequence(oriented, batch_first=True) if oriented else None,
    )


def _with_gaps_filled(shapes: Sequence[Tensor | None]) -> list[Tensor] | None:
    """Give an empty tensor to each sample without shapes. Return None if no sample has any."""
    present = [part for part in shapes if part is not None and len(part)]
    if not present:
        return None
    empty = present[0][:0]
    return [(empty if part is None or not len(part) else part).detach() for part in shapes]


def _check_length(batch: Batch, length: int) -> None:
    real = int((batch.indices >= 0).sum())  # The adapters drop fillers, which come last.
    if length not in (real, len(batch.indices)):
        raise DataError(f"There are detections for {length} images, and the batch has {real}.")


def _unknown_form_error(given: Any) -> DataError:
    found = (
        f"a tensor of {list(given.shape)}" if isinstance(given, Tensor) else type(given).__name__
    )
    return DataError(
        "Detections must be the output of a detector of torchvision or Hugging Face, Ultralytics' "
        "Results, (n, 6) or (n, 7) rows for each image after non-maximum suppression, or "
        f"(rows, counts), not {found}."
    )


def listed_names(names: Sequence[str] | Mapping[int, str]) -> tuple[str, ...]:
    """Return names by their number. A number that a dict skips gets an empty name."""
    if not isinstance(names, Mapping):
        return tuple(map(str, names))
    by_number = {int(number): str(name) for number, name in names.items()}
    return tuple(by_number.get(number, "") for number in range(max(by_number, default=-1) + 1))


def carried_names(detections: Any, dataset_names: Sequence[str]) -> tuple[str, ...] | None:
    """Return the names in Ultralytics' Results, unless they are only placeholders such as "0"."""
    if not isinstance(detections, (list, tuple)) or not detections:
        return None
    given = getattr(detections[0], "names", None)
    if not isinstance(given, (Mapping, list)):  # A tensor's `names` are a tuple.
        return None
    names = listed_names(given)
    are_numbers = all(name in (str(n), f"class{n}") for n, name in enumerate(names))
    return None if are_numbers and not set(names) >= set(dataset_names) else names


def match_classes(names: Sequence[str], dataset_names: Sequence[str]) -> Classes:
    """Find the dataset's class for each of a detector's class names."""
    if tuple(names) == tuple(dataset_names):  # Two classes may share a name.
        return Classes(names, np.arange(len(names)))
    number_of = {name: number for number, name in enumerate(dataset_names)}
    # Case may tell two classes apart, as for letters, so it is overlooked only for the others.
    unmatched = {name.casefold(): number_of[name] for name in sorted(set(number_of) - set(names))}
    class_of = [number_of.get(name, unmatched.get(name.casefold(), -1)) for name in names]
    known = set(class_of)
    unknown = [name for number, name in enumerate(dataset_names) if number not in known]
    if len(unknown) == len(dataset_names):
        raise DataError(
            f"The detector has none of the dataset's classes, such as {unknown[:3]}. Its own are "
            f"such as {list(names[:3])}. Pass Evaluator as names what the dataset calls them."
        )
    if unknown:
        warn(
            f"The detector lacks {len(unknown)} of the dataset's classes, such as {unknown[:3]}. "
            "Their boxes count as missed."
        )
    return Classes(names, np.array(class_of, np.int64))
