"""The loader's box kernel, for the labels of a single image."""

from __future__ import annotations

import numpy as np

from yolo_data.plan.box_kernel import carry_boxes
from yolo_data.plan.samples import Placement


def carried_labels(
    labels: np.ndarray,
    placed_xyxy: np.ndarray,
    canvas_wh: tuple[int, int],
    output_from_canvas: np.ndarray,
    output_wh: tuple[int, int],
) -> tuple[np.ndarray, np.ndarray]:
    """Put an image's labels on a canvas, and carry them to the output through a 3x3 matrix.

    Return those of which anything is left, as float64, and their places in `labels`.
    """
    placed = np.array([[placed_xyxy]], np.float64)
    windows = placed.clip(0, np.tile(canvas_wh, 2))
    placement = Placement(
        np.zeros((1, 1), np.int64), placed, windows, output_from_canvas[None, None], np.ones((1, 1))
    )
    rows = np.ascontiguousarray(labels, np.float64)
    kept = carry_boxes(placement, rows, np.array([0, len(rows)]), output_wh)
    return np.column_stack([rows[kept.source_rows, 0], kept.boxes]), kept.source_rows
