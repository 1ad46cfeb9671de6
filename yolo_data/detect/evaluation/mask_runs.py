"""Masks as runs of pixels, so that those of a large image are never drawn at its size."""

from __future__ import annotations

from typing import Any, NamedTuple, Sequence

import numpy as np

from yolo_data.detect.evaluation.coco_shapes import mask_tools

_COLUMN_STEP = 2**32  # More than any image's height.


class Runs(NamedTuple):
    """Each run goes down one column. They are sorted by column, and then from the top."""

    columns: np.ndarray  # (R,) int64
    tops: np.ndarray  # (R,) int64
    bottoms: np.ndarray  # (R,) int64, one past the last pixel

    @classmethod
    def of_tile(cls, segmentation: dict[str, Any], left: int, top: int) -> Runs:
        """Move a mask in COCO's form from a tile into its image."""
        pixels = mask_tools().decode(segmentation).T
        columns = np.flatnonzero(pixels.any(axis=1))
        padded = np.zeros((len(columns), pixels.shape[1] + 2), bool)
        padded[:, 1:-1] = pixels[columns]
        places, edges = np.nonzero(padded[:, 1:] != padded[:, :-1])
        return cls(columns[places[::2]] + left, edges[::2] + top, edges[1::2] + top)

    @property
    def area(self) -> int:
        return int((self.bottoms - self.tops).sum())

    def within(self, window: Sequence[int]) -> Runs:
        x0, y0, x1, y1 = window
        tops, bottoms = np.maximum(self.tops, y0), np.minimum(self.bottoms, y1)
        kept = (self.columns >= x0) & (self.columns < x1) & (tops < bottoms)
        return Runs(self.columns[kept], tops[kept], bottoms[kept])

    def shared_area(self, other: Runs) -> int:
        # With the starts and the ends each sorted, runs overlap from a start to the end before it.
        edges = np.concatenate([self._edges(_COLUMN_STEP), other._edges(_COLUMN_STEP)])
        starts, ends = np.sort(edges, axis=0).T
        return int(np.maximum(ends[:-1] - starts[1:], 0).sum())

    def encoded(self, width: int, height: int) -> dict[str, Any]:
        """Return COCO's form, for an image of this size."""
        counts = np.diff([0, *self._edges(height).ravel().tolist(), width * height]).tolist()
        plain = {"size": [height, width], "counts": counts}
        return dict(mask_tools().frPyObjects(plain, height, width))

    def _edges(self, height: int) -> np.ndarray:
        """Return the (R, 2) starts and ends, counted down one column after another."""
        return np.asarray(
            np.column_stack([self.tops, self.bottoms]) + self.columns[:, None] * height
        )
