"""Rendering samples through the hook, the function that a user passes as `augment`."""

from __future__ import annotations

from dataclasses import dataclass
from functools import partial
from typing import Any, Callable, NamedTuple, Sequence, Tuple

import cv2
import numpy as np

from yolo_data.batch import Batch
from yolo_data.devices.backends import Backend
from yolo_data.errors import DataError
from yolo_data.index import Index
from yolo_data.layout.padding import pad_boxes
from yolo_data.plan import Samples
from yolo_data.redaction import redacted_cause
from yolo_data.render import CpuRenderer, Scene
from yolo_data.support.wording import quoted

Hook = Callable[[np.ndarray, np.ndarray, np.random.Generator], Tuple[Any, Any]]
_ROUNDING = 1e-5  # The error of a box that has been through another library's coordinates.
_FARTHEST = 3  # From the middle, in image sides. A box that reaches further must be in pixels.


class HookEffects(NamedTuple):
    """What a hook has done to each of (batches, B) samples, once they are rendered."""

    boxes_cut: np.ndarray  # int64, the boxes that it added and that did not fit
    is_warped: np.ndarray  # bool, whether it moved or added a box


@dataclass(frozen=True, eq=False)
class HookedRenderer:
    """Renders each sample on the CPU, and passes it through the hook into its batch."""

    hook: Hook
    renderer: CpuRenderer
    backend: Backend
    index: Index
    may_cut_boxes: bool

    def render_calls(
        self, scene: Scene, samples: Samples, labels: np.ndarray, batches: Sequence[Batch]
    ) -> tuple[list[Callable[[], None]], HookEffects]:
        """Return a call for each sample, and the record that those calls fill in."""
        batch_size = self.renderer.spec.batch_size
        boxes_cut = np.zeros((len(batches), batch_size), np.int64)
        is_warped = np.zeros(boxes_cut.shape, bool)

        def render(sample: int, images: Any, batch: Batch) -> None:
            in_batch = slice(sample % batch_size, sample % batch_size + 1)
            pixels = self.renderer.unfinished(scene.part(slice(sample, sample + 1)))
            out, leader = images[in_batch], samples.image_ids[sample, 0]
            if leader < 0:  # The hook never sees a filler.
                self.renderer.finish(pixels, out)
                return
            given = labels[sample, labels[sample, :, 3] > 0]
            given[:, 0] -= batch.first_class
            image, rows = self._augmented(pixels[0], given, samples.seeds.item(sample), leader)
            if not batch.is_warped and rows is not given:
                is_warped.flat[sample] = _has_new_boxes(rows, given)
            rows[:, 0] += batch.first_class
            padded = pad_boxes(rows, np.array([len(rows)]), labels.shape[1])
            boxes_cut.flat[sample] = padded.cut.item()
            with self.backend.writing(batch.labels[in_batch]) as label_rows:
                label_rows[...] = padded.rows
            if isinstance(out, np.ndarray) and out.dtype == np.uint8:  # It needs no conversion.
                cv2.split(image, list(out[0]))
            else:
                cv2.split(image, list(pixels[0]))
                self.renderer.finish(pixels, out)

        calls: list[Callable[[], None]] = []
        for number, batch in enumerate(batches):
            images, first = self.renderer.sliceable(batch.images), number * batch_size
            calls += [partial(render, first + row, images, batch) for row in range(batch_size)]
        return calls, HookEffects(boxes_cut, is_warped)

    def _augmented(
        self, planes: np.ndarray, rows: np.ndarray, seed: int, leader: int
    ) -> tuple[np.ndarray, np.ndarray]:
        """Return the (H, W, C) image and the rows that the hook makes of (C, H, W) `planes`."""
        image, rng = np.atleast_3d(cv2.merge(list(planes))), np.random.default_rng(seed)
        subject = f"On the sample that {self.index.path(leader)} leads, augment"
        try:
            result = self.hook(image, rows.copy(), rng)
        except Exception as error:
            problem = f"{subject} raised {type(error).__name__}: {error}"
            raise DataError(problem) from redacted_cause(error)
        try:
            if not (isinstance(result, (tuple, list)) and len(result) == 2):
                raise _WrongResultError(f"must return an image and labels, not {quoted(result)}")
            return _checked_image(result[0], image), self._checked_rows(result[1], rows)
        except _WrongResultError as error:
            raise DataError(f"{subject} {error}.") from None

    def _checked_rows(self, given: Any, before: np.ndarray) -> np.ndarray:
        """Return the hook's labels, clipped to the image, or `before` if they have not changed."""
        try:
            rows = np.array(given, np.float32)
        except (TypeError, ValueError):
            raise _WrongResultError(f"must return (n, 5) labels, not {quoted(given)}") from None
        rows = rows if rows.size else rows.reshape(0, 5)
        if rows.shape[1:] != (5,):
            raise _WrongResultError(f"must return (n, 5) labels, not {rows.shape}")
        if rows.shape == before.shape and (np.abs(rows - before) <= _ROUNDING).all():
            return before
        if (task := self.renderer.spec.task.task) != "detect":
            raise _WrongResultError(
                f"changed the labels. For {task}, it may change only the pixels"
            )
        classes, centres, sides = np.hsplit(rows, [1, 3])
        is_class = (classes == classes.clip(0, len(self.index.names) - 1).round())[:, 0]
        reach = np.abs(centres - 0.5) + sides / 2  # From the middle to the box's farther edge.
        is_valid = is_class & ((reach <= _FARTHEST) & (sides >= 0)).all(axis=1)
        if not is_valid.all():
            row = rows[~is_valid][0]
            raise _WrongResultError(
                f"returned the row {row.tolist()}. A row is a class from 0 to "
                f"{len(self.index.names) - 1}, and then cx, cy, w and h as fractions of the image"
            )
        low, high = (centres - sides / 2).clip(min=0), (centres + sides / 2).clip(max=1)
        sticks_out = (reach > 0.5 + _ROUNDING).any(axis=1)
        rows[sticks_out, 1:] = np.hstack([(low + high) / 2, high - low])[sticks_out]
        rows = rows[(rows[:, 3:] > 0).all(axis=1)]
        if len(rows) > self.renderer.spec.max_bbox and not self.may_cut_boxes:
            raise _WrongResultError(
                f"returned {len(rows)} boxes, and a sample has room for "
                f"{self.renderer.spec.max_bbox}. Set dataset.max_bbox_per_scale to the most that "
                "it can return"
            )
        return np.asarray(rows)


class _WrongResultError(Exception):
    """A hook's result is unusable. The message completes a sentence whose subject is `augment`."""


def _has_new_boxes(rows: np.ndarray, before: np.ndarray) -> bool:
    is_same = (np.abs(rows[:, None, 1:] - before[:, 1:]) <= _ROUNDING).all(axis=2)
    return not is_same.any(axis=1).all()


def _checked_image(given: Any, before: np.ndarray) -> np.ndarray:
    is_array = isinstance(given, np.ndarray)
    image = np.atleast_3d(given) if is_array else None
    if image is None or (image.shape, image.dtype) != (before.shape, before.dtype):
        found = f"{given.dtype} of shape {given.shape}" if is_array else type(given).__name__
        raise _WrongResultError(
            f"must return an array of {before.dtype} with the shape {before.shape}, not {found}"
        )
    if image.dtype.kind == "f" and not np.isfinite(image).all():
        raise _WrongResultError("returned an image with NaN or infinite values")
    return np.ascontiguousarray(image)
