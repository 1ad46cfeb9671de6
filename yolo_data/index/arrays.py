"""What a tiled index knows of the images that it was cut from."""

from __future__ import annotations

from dataclasses import dataclass, replace
from functools import cached_property
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from yolo_data.support.fingerprint import fingerprint_of

if TYPE_CHECKING:
    from yolo_data.index.index import Index


class Window(NamedTuple):
    """Where a tile lies."""

    image: int  # A position in the index that the tile was cut from.
    rectangle: tuple[int, int, int, int]  # x0, y0, x1, y1 in pixels of that image, upright


@dataclass(frozen=True, eq=False)
class Tiling:
    """It has an entry for each of N tiles, and for each of their M boxes."""

    whole: Index
    parents: np.ndarray  # (N,) int64, rows of `whole`
    rectangles: np.ndarray  # (N, 4) int64
    # (M,) float32, the area of each object in its tile over the most that a tile could show of it
    box_shares: np.ndarray
    follows_outline: np.ndarray  # (M,) bool: the box encloses what the tile shows of an outline
    is_tight: bool  # Whether outlines were cut, wherever there were any.
    is_by_content: bool = False  # Whether its empty tiles are not those that paths choose.

    @classmethod
    def of(cls, index: Index) -> Tiling:
        """Take each image of an index that is not tiled for its own single tile."""
        if index.tiling:
            return index.tiling
        rectangles = np.hstack([np.zeros_like(index.image_wh), index.image_wh])
        by_box = np.ones(len(index.box_rows), np.float32), np.zeros(len(index.box_rows), bool)
        return cls(index, np.arange(len(index)), rectangles, *by_box, is_tight=False)

    @cached_property
    def fingerprint(self) -> str:
        return fingerprint_of(self.parents, self.rectangles)

    @cached_property
    def is_cut(self) -> np.ndarray:
        """(N,) booleans, false for a tile that is all of its image."""
        sides = self.rectangles[:, 2:] - self.rectangles[:, :2]
        return np.asarray((sides < self.whole.image_wh[self.parents]).any(axis=1))

    def has_whole_boxes(self, rows: np.ndarray | slice) -> np.ndarray:
        """Say of some boxes whether the tile's edge has cut next to nothing off them."""
        return np.asarray(self.box_shares[rows] > 0.99)

    def first_siblings(self, tiles: np.ndarray) -> np.ndarray:
        """Return the first tile of each one's image. Their file is read under its number."""
        order, offsets = self._by_parent
        return np.asarray(order[offsets[self.parents[tiles]]])

    def taken(self, tiles: np.ndarray, rows: np.ndarray) -> Tiling:
        by_tile = replace(self, parents=self.parents[tiles], rectangles=self.rectangles[tiles])
        return by_tile.with_boxes(rows)

    def with_boxes(self, rows: np.ndarray) -> Tiling:
        return replace(
            self, box_shares=self.box_shares[rows], follows_outline=self.follows_outline[rows]
        )

    def tiles_of(self, parent: int) -> np.ndarray:
        order, offsets = self._by_parent
        return order[offsets[parent] : offsets[parent + 1]]

    @cached_property
    def _by_parent(self) -> tuple[np.ndarray, np.ndarray]:
        counts = np.bincount(self.parents, minlength=len(self.whole))
        return np.argsort(self.parents, kind="stable"), np.append(0, np.cumsum(counts))
