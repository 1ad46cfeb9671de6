"""An Albumentations pipeline as a loader's `augment`."""

from __future__ import annotations

import copy
import warnings
from collections import deque
from typing import Any

import numpy as np

from yolo_data.errors import DataError
from yolo_data.layout.boxes import cxcywh_from_xyxy, xyxy_from_cxcywh
from yolo_data.support.imports import import_extra
from yolo_data.support.wording import quoted

__all__ = ["hook_for"]
_BOX_FILTERS = ("min_area", "min_visibility", "min_width", "min_height", "max_accept_ratio")


def hook_for(pipeline: Any) -> _Hook:
    """Return a function for `Loader(augment=...)` that applies `pipeline` to pixels and boxes.

    `pipeline` is an `A.Compose`, one transform or a list of them, and must keep the image's size.
    Of its `bbox_params`, only the filters count, such as `min_visibility`. Its seed is replaced for
    each sample, so that resuming stays exact.
    """
    library = import_extra("albumentations", "albumentations")
    steps = list(pipeline) if isinstance(pipeline, (list, tuple)) else [pipeline]
    if not all(isinstance(step, (library.BasicTransform, library.BaseCompose)) for step in steps):
        raise DataError(f"hook_for takes transforms of Albumentations, not {quoted(pipeline)}.")
    steps, probability, filters = copy.deepcopy(steps), 1.0, {}
    if isinstance(pipeline, library.Compose):
        steps, probability = steps[0].transforms, pipeline.p
        if processor := pipeline.processors.get("bboxes"):
            settings = vars(processor.params)
            filters = {name: settings[name] for name in _BOX_FILTERS if name in settings}
    if not any(filters.values()) and all(_ignores_boxes(step, library) for step in steps):
        # Leave the boxes out, since checking them takes longer than a light step does.
        return _Hook(library.Compose(steps, p=probability))
    bbox_params = library.BboxParams("albumentations", **filters)
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Got processor for bboxes")  # If no step moves a box.
        return _Hook(library.Compose(steps, bbox_params=bbox_params, p=probability))


def _ignores_boxes(step: Any, library: Any) -> bool:
    """Say whether a step surely has no use for boxes. A user's subclass may look at them."""
    if not type(step).__module__.startswith("albumentations."):
        return False
    if isinstance(step, library.BaseCompose):
        return not step.processors and all(_ignores_boxes(inner, library) for inner in step)
    return isinstance(step, library.ImageOnlyTransform) and "bboxes" not in step.targets_as_params


class _Hook:
    """Applies a pipeline. That holds its random generator, so each thread works with a copy."""

    def __init__(self, pipeline: Any) -> None:
        self._pipeline = pipeline
        self._idle_copies: deque[Any] = deque()

    def __reduce__(self) -> tuple[Any, ...]:
        return _Hook, (self._pipeline,)

    def __call__(
        self, image: np.ndarray, labels: np.ndarray, rng: np.random.Generator
    ) -> tuple[np.ndarray, np.ndarray]:
        try:
            pipeline = self._idle_copies.pop()
        except IndexError:
            pipeline = copy.deepcopy(self._pipeline)
        pipeline.set_random_seed(int(rng.integers(2**32)))
        if "bboxes" in pipeline.processors:
            image, labels = self._apply_with_boxes(pipeline, image, labels)
        else:
            image = pipeline(image=image)["image"]
        self._idle_copies.append(pipeline)
        return image, labels

    @staticmethod
    def _apply_with_boxes(
        pipeline: Any, image: np.ndarray, labels: np.ndarray
    ) -> tuple[np.ndarray, np.ndarray]:
        corners = xyxy_from_cxcywh(labels[:, 1:]).clip(0, 1)
        has_area = (corners[:, 2:] > corners[:, :2]).all(axis=1)  # Albumentations refuses others.
        result = pipeline(image=image, bboxes=np.hstack([corners, labels[:, :1]])[has_area])
        rows = np.reshape(result["bboxes"], (-1, 5))
        return result["image"], np.hstack([rows[:, 4:], cxcywh_from_xyxy(rows[:, :4])])
