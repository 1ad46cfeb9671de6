"""Telling which detections in neighbouring tiles are one object, and what its box is.

Suppression by IoU cannot do it, since the parts of a cut object overlap little. Here two detections
are compared only where both tiles can see, and there the parts of one object agree.
"""

from __future__ import annotations

from functools import partial
from typing import Iterator, NamedTuple

import numpy as np

_LEAST_AGREEMENT = 0.5  # Of the smaller of two boxes.
_AT_EDGE = 2.0  # In pixels. A box that ends this near an inner edge of its tile may go on.
_FIT_POWER = 4  # So that a close fit counts for more than a high score.
_FILLING_FIT = 0.99  # Boxes that fill the shared region all look alike, so they lose any tie.


class Piece(NamedTuple):
    """What was found in one tile."""

    rectangle: np.ndarray  # (4,) the tile's corners in its image
    rows: np.ndarray  # (n, 6): x0, y0, x1, y1 in that image, score, class


class _Match(NamedTuple):
    """Two detections that could be one object. The greater of two matches is the better."""

    tiles_overlap: bool  # Tiles that only touch cannot tell one object from two that touch.
    fit: float
    one: int
    other: int


class Merged(NamedTuple):
    rows: np.ndarray  # (m, 6) as in a Piece, with the best first
    sources: list[list[int]]  # For each, the detections that give its shape, counted over all.


def merged(pieces: list[Piece], image_wh: np.ndarray) -> Merged:
    """An object takes the box of its best view that no edge cuts, or else the hull of its parts."""
    counts = [len(piece.rows) for piece in pieces]
    rows = np.concatenate([piece.rows for piece in pieces])
    tiles = np.arange(len(pieces)).repeat(counts)
    edges = np.array([piece.rectangle for piece in pieces])[tiles]
    is_inner = (edges > 0) & (edges < np.tile(image_wh, 2))
    is_uncut = (~((np.abs(rows[:, :4] - edges) <= _AT_EDGE) & is_inner).any(axis=1)).tolist()
    best_first = np.argsort(-rows[:, 4], kind="stable").tolist()
    objects: dict[int, list[int]] = {}
    owners = _owners(sorted(_matches(pieces), reverse=True), tiles.tolist())
    for row in best_first:
        objects.setdefault(owners[row], []).append(row)

    result, sources = rows[[views[0] for views in objects.values()]], []
    for row, views in zip(result, objects.values()):
        sources.append([view for view in views if is_uncut[view]][:1] or views)
        if len(views) > 1:
            row[:2], row[2:4] = (
                rows[sources[-1], :2].min(axis=0),
                rows[sources[-1], 2:4].max(axis=0),
            )
    return Merged(result, sources)


def _matches(pieces: list[Piece]) -> Iterator[_Match]:
    rectangles = np.array([piece.rectangle for piece in pieces], np.float64)
    firsts = np.cumsum([0, *(len(piece.rows) for piece in pieces)])
    for one in np.flatnonzero(np.diff(firsts)).tolist():
        near = np.maximum(rectangles[one, :2], rectangles[:, :2])
        far = np.minimum(rectangles[one, 2:], rectangles[:, 2:])
        meets = (near <= far).all(axis=1) & (near < far).any(axis=1) & (np.diff(firsts) > 0)
        for other in one + 1 + np.flatnonzero(meets[one + 1 :]):
            (ours, a), (theirs, b) = (
                _within(pieces[tile].rows, near[other], far[other]) for tile in (one, other)
            )
            sides = np.minimum(a[:, None, 2:4], b[:, 2:4]) - np.maximum(a[:, None, :2], b[:, :2])
            shared = sides.clip(min=0).prod(axis=-1)
            area_a, area_b = _areas(a)[:, None], _areas(b)
            agrees = shared >= _LEAST_AGREEMENT * np.minimum(area_a, area_b)
            i, j = np.nonzero(agrees & (a[:, None, 5] == b[:, 5]))
            ious = shared[i, j] / (area_a[i, 0] + area_b[j] - shared[i, j])
            fits = ious**_FIT_POWER * np.minimum(a[i, 4], b[j, 4]).clip(min=1e-9)
            region = far[other] - near[other]
            fits[np.isclose(shared[i, j], region.clip(min=1).prod())] *= _FILLING_FIT
            pairs = (firsts[one] + ours[i]).tolist(), (firsts[other] + theirs[j]).tolist()
            yield from map(partial(_Match, bool(region.all())), fits.tolist(), *pairs)


def _within(rows: np.ndarray, near: np.ndarray, far: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return the places of the rows that show in a region, and those rows clipped to it."""
    # Tiles without overlap share only a line. Every box that reaches it then counts as crossing.
    is_line, clipped = near == far, rows.copy()
    reaches = (rows[:, :2] <= near + _AT_EDGE) & (rows[:, 2:4] >= far - _AT_EDGE)
    clipped[:, :2] = np.where(is_line, 0, rows[:, :2].clip(near, far))
    clipped[:, 2:4] = np.where(is_line, reaches, rows[:, 2:4].clip(near, far))
    places = np.flatnonzero(_areas(clipped) > 0)
    return places, clipped[places]


def _areas(rows: np.ndarray) -> np.ndarray:
    return np.asarray((rows[:, 2:4] - rows[:, :2]).clip(min=0).prod(axis=1))


def _owners(matches: list[_Match], tiles: list[int]) -> list[int]:
    """Number each row's object. Two that a detector kept apart in one tile stay apart."""
    owners = list(range(len(tiles)))
    views = [{tile: row} for row, tile in enumerate(tiles)]
    for _, _, one, other in matches:
        kept, joined = sorted((owners[one], owners[other]), key=lambda owner: -len(views[owner]))
        if views[kept].keys().isdisjoint(views[joined]):
            views[kept].update(views[joined])
            for row in views[joined].values():
                owners[row] = kept
    return owners
