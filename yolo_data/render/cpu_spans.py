"""Where a tile lies in each row of the output, and where those pixels lie in its image."""

from __future__ import annotations

import numpy as np

from yolo_data.devices import jit


@jit.compiled
def find_spans(matrix: np.ndarray, window: np.ndarray, width: int, spans: np.ndarray) -> None:
    """Fill (H, 2) `spans` with the range of columns in each row that `matrix` maps into `window`.

    Two tiles that share an edge compute the same column for it, so no pixel falls between them.
    """
    spans[:] = 0
    if window[2] <= window[0] or window[3] <= window[1]:
        return
    for y in range(len(spans)):
        start, stop = 0.0, float(width)
        depth = matrix[2, 1] * y + matrix[2, 2]
        for edge in range(4):
            # A pixel is past the edge where slope * x + level >= 0.
            axis, place, is_near = edge % 2, window[edge], edge < 2
            slope = matrix[axis, 0] - place * matrix[2, 0]
            level = matrix[axis, 1] * y + matrix[axis, 2] - place * depth
            if slope == 0:
                stop = stop if (level >= 0) == is_near else 0.0
            elif (slope > 0) == is_near:
                start = max(start, np.ceil(-level / slope))
            else:
                stop = min(stop, np.ceil(-level / slope))
        if start < stop:
            spans[y, 0], spans[y, 1] = start, stop


@jit.compiled
def compose(
    source_from_canvas: np.ndarray, canvas_from_pixel: np.ndarray, source_from_pixel: np.ndarray
) -> None:
    for column in range(3):
        depth = source_from_pixel[2, column] = canvas_from_pixel[2, column]
        for axis in range(2):
            scale, shift = source_from_canvas[axis], source_from_canvas[axis + 2]
            source_from_pixel[axis, column] = (
                scale * canvas_from_pixel[axis, column] + shift * depth
            )
