"""The CPU renderer's steps beyond 8-bit pictures with HSV gains.

The kernel takes None in place of Extras where none is needed, and is then compiled without them.
"""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from yolo_data.devices import jit
from yolo_data.devices.simd import (
    LANES,
    clamped,
    full,
    lane_numbers,
    load,
    store,
    store_bytes,
    store_floats,
    to_bytes,
    to_floats,
    to_ints,
    where,
)
from yolo_data.render.cpu_colour import Gains, pixels_at, recolour, store_pixels
from yolo_data.render.cpu_distortion import distort, mean_grey
from yolo_data.render.cpu_sampling import Bands, Places, SourceImage, sample_bands, sample_warped


class Extras(NamedTuple):
    distortions: np.ndarray  # The first three are as in a Scene.
    colour_maps: np.ndarray
    taps: np.ndarray
    bands: Bands
    mean_and_std: np.ndarray  # (2, C) float32 if the output is float32, and else (0, C)


class SampleExtras(NamedTuple):
    """The Extras of one sample, with room to work in."""

    distortion: np.ndarray
    colour_map: np.ndarray
    taps: np.ndarray
    bands: Bands
    mean_and_std: np.ndarray
    pivot: float  # The grey that contrast leaves as it is.
    patches: np.ndarray
    rows: np.ndarray  # (2, C * pitch) float32
    matrix: np.ndarray  # (3, 3) float64


@jit.compiled
def look_of(
    extras: Extras,
    sample: int,
    source_wh: np.ndarray,
    addresses: np.ndarray,
    patches: np.ndarray,
    pitch: int,
) -> SampleExtras:
    distortion, bands, pivot = extras.distortions[sample], extras.bands, 0.0
    if len(distortion) and distortion[1] * distortion[4] != 1:
        pivot = mean_grey(source_wh, addresses, bands, distortion[0])
    rows, matrix = np.zeros((2, bands.number * pitch), np.float32), np.empty((3, 3))
    colour_map, taps, scaling = extras.colour_maps[sample], extras.taps[sample], extras.mean_and_std
    return SampleExtras(distortion, colour_map, taps, bands, scaling, pivot, patches, rows, matrix)


@jit.inlined
def is_plain_picture(source: SourceImage, look: SampleExtras) -> bool:
    return look.bands.size == 1 and look.bands.number == len(source.channels)


@jit.inlined
def taps_of(look: SampleExtras, layer: int) -> tuple[int, int]:
    return (look.taps[layer, 0], look.taps[layer, 1]) if len(look.taps) else (1, 1)


@jit.inlined
def sample_averaged(
    source: SourceImage,
    matrix: np.ndarray,
    y: int,
    span: tuple[int, int],
    places: Places,
    taps: tuple[int, int],
    look: SampleExtras,
) -> None:
    """Put the mean of a grid of samples within each pixel into the first of the look's rows."""
    (total, own), shifted, count = look.rows, look.matrix, taps[0] * taps[1]
    for tap in range(count):
        across, down = (tap % taps[0] + 0.5) / taps[0] - 0.5, (tap // taps[0] + 0.5) / taps[1] - 0.5
        for i in range(3):
            shifted[i, 0], shifted[i, 1] = matrix[i, 0], matrix[i, 1]
            shifted[i, 2] = matrix[i, 2] + across * matrix[i, 0] + down * matrix[i, 1]
        if is_plain_picture(source, look):
            sample_warped(source, shifted, y, span, places, own if tap else total)
        else:
            sample_bands(source, look.bands, shifted, y, span, places, own if tap else total)
        scale = 1 / count if tap == count - 1 else 1.0
        for first in range(0, len(total) if tap else 0, len(places.pixels)):
            for x in range(first + span[0], first + span[1], LANES):
                store(total, x, (load(total, x) + load(own, x)) * scale)


@jit.inlined
def place_span(look: SampleExtras, span: tuple[int, int], row: np.ndarray) -> None:
    """Distort a span of the first of the look's rows, and copy it into `row`."""
    sampled, channels = look.rows[0], look.bands.number
    if len(look.distortion):
        distort(sampled, channels, span, look.distortion, look.pivot)
    for x in range(span[0], span[1], LANES):
        is_inside = lane_numbers() < span[1] - x
        for at in range(x, len(row), len(row) // channels):
            store(row, at, where(is_inside, load(sampled, at), load(row, at)))


@jit.inlined
def finish_row(
    row: np.ndarray, width: int, gains: Gains, look: SampleExtras, out: np.ndarray, y: int
) -> None:
    """Recolour and paint a whole row, and store it in the bytes of (C, H, W) `out`."""
    channels, pitch = len(out), len(row) // len(out)
    recolour(row, channels, width, gains)
    for patch in look.patches:
        for channel in range(channels if patch[1] <= y < patch[3] else 0):
            first = (channels - 1 - channel) * pitch
            row[first + patch[0] : first + patch[2]] = patch[4 + channel % 3] + 0.5
    if len(look.colour_map):
        _map_colours(row, width, look.colour_map)
    for channel in range(channels):
        plane, first = out[channel, y], (channels - 1 - channel) * pitch
        if not len(look.mean_and_std):
            for x in range(0, width, LANES):
                store_bytes(plane, x, to_bytes(load(row, first + x)), width - x)
            continue
        mean, std = full(look.mean_and_std[0, channel]), full(look.mean_and_std[1, channel])
        for x in range(0, width, LANES):
            levels = load(row, first + x)
            levels = levels - 0.5 if look.bands.size > 1 else to_floats(to_ints(levels))
            store_floats(plane, x, (clamped(levels, 255) / 255 - mean) / std, width - x)


@jit.inlined
def _map_colours(row: np.ndarray, width: int, rgb_map: np.ndarray) -> None:
    if rgb_map[0, 0] == rgb_map[1, 1] == rgb_map[2, 2] == 1:
        return
    for x in range(0, width, LANES):
        blue, green, red = pixels_at(row, x)
        mapped = (
            red * rgb_map[2, 0] + green * rgb_map[2, 1] + blue * rgb_map[2, 2],
            red * rgb_map[1, 0] + green * rgb_map[1, 1] + blue * rgb_map[1, 2],
            red * rgb_map[0, 0] + green * rgb_map[0, 1] + blue * rgb_map[0, 2],
        )
        store_pixels(row, x, mapped)
