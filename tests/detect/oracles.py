"""Slow and obvious ways to score, which share no code with the package."""

import cmath
from itertools import product


def plain_shared_area(first, second):
    """Collect the corners that lie in the other box and the crossings of the edges."""
    ours, theirs = _corners(first), _corners(second)
    points = [point for point in ours if _is_inside(point, second)]
    points += [point for point in theirs if _is_inside(point, first)]
    for (a, b), (c, d) in product(_edges(ours), _edges(theirs)):
        slant = _cross(b - a, d - c)
        if abs(slant) > 1e-9:
            along_ours, along_theirs = _cross(c - a, d - c) / slant, _cross(c - a, b - a) / slant
            if 0 <= along_ours <= 1 and 0 <= along_theirs <= 1:
                points.append(a + along_ours * (b - a))
    if not points:
        return 0
    middle = sum(points) / len(points)
    around = sorted((point - middle for point in points), key=cmath.phase)
    return sum(_cross(a, b) for a, b in _edges(around)) / 2


def plain_rotated_iou(first, second):
    shared = plain_shared_area(first, second)
    return shared / (first[2] * first[3] + second[2] * second[3] - shared)


def _corners(box):
    cx, cy, w, h, angle = map(float, box)
    offsets = (complex(-w, -h), complex(w, -h), complex(w, h), complex(-w, h))
    return [complex(cx, cy) + offset / 2 * cmath.exp(1j * angle) for offset in offsets]


def _is_inside(point, box):
    cx, cy, w, h, angle = map(float, box)
    offset = (point - complex(cx, cy)) * cmath.exp(-1j * angle)
    return abs(offset.real) <= w / 2 + 1e-11 and abs(offset.imag) <= h / 2 + 1e-11


def _edges(points):
    return list(zip(points, points[1:] + points[:1]))


def _cross(a, b):
    return a.real * b.imag - a.imag * b.real
