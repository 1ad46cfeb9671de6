"""The CPU's pixel loops: sample, recolour and store, one row of one tile at a time.

Each step is a short loop over buffers that stay in the L1 cache, because LLVM vectorises those
and would not vectorise one long loop. They share a file because Numba's cache only notices a
change to the file of the function that Python calls.
"""

from __future__ import annotations

import numpy as np
from numpy import float32, int32, uint8, uint32, uint64

from yolo_data import jit


@jit.fast
def draw_samples(
    words: np.ndarray,
    canvas_from_pixel: np.ndarray,
    gains: np.ndarray,
    windows: np.ndarray,
    source_from_canvas: np.ndarray,
    source_wh: np.ndarray,
    offsets: np.ndarray,
    fill: int,
    out: np.ndarray,
) -> None:
    """Draw the arrays of a Scene into (B, C, H, W) uint8 `out`.

    `words[i]` is the little-endian uint32 that starts at byte `i` of the pool, so one load
    fetches all of a pixel's channels.
    """
    for sample in range(len(out)):
        grey = min(float32(fill) * float32(gains[sample, 2]), float32(255))
        out[sample] = uint8(grey + float32(0.5))
        for tile in range(windows.shape[1]):
            spans = _row_spans(canvas_from_pixel[sample], windows[sample, tile], out[sample])
            matrix = _source_from_pixel(source_from_canvas[sample, tile], canvas_from_pixel[sample])
            width, height = source_wh[sample, tile]
            image_words = words[offsets[sample, tile] :]
            _draw_tile(image_words, width, height, matrix, spans, gains[sample], out[sample])


@jit.exact
def _row_spans(matrix: np.ndarray, window: np.ndarray, out: np.ndarray) -> np.ndarray:
    """Return the (H, 2) range of columns in each row that `matrix` maps into `window`.

    Two tiles that share an edge compute the same column for it, so no pixel falls between them.
    """
    _, height, width = out.shape
    spans = np.zeros((height, 2), np.int64)
    if window[2] <= window[0] or window[3] <= window[1]:
        return spans
    for y in range(height):
        start, stop = 0.0, float(width)
        for edge in range(4):
            # Past the edge on the canvas where slope * x + level >= 0.
            axis, place, is_near = edge % 2, window[edge], edge < 2
            slope = matrix[axis, 0] - place * matrix[2, 0]
            level = matrix[axis, 1] * y + matrix[axis, 2] - place * (matrix[2, 1] * y + matrix[2, 2])
            if slope == 0:
                stop = stop if (level >= 0) == is_near else 0.0
            elif (slope > 0) == is_near:
                start = max(start, np.ceil(-level / slope))
            else:
                stop = min(stop, np.ceil(-level / slope))
        if start < stop:
            spans[y, 0], spans[y, 1] = start, stop
    return spans


@jit.exact
def _source_from_pixel(scale_and_shift: np.ndarray, canvas_from_pixel: np.ndarray) -> np.ndarray:
    matrix = canvas_from_pixel.copy()
    for axis in range(2):
        scale, shift = scale_and_shift[axis], scale_and_shift[axis + 2]
        for column in range(3):
            matrix[axis, column] = scale * matrix[axis, column] + shift * matrix[2, column]
    return matrix


@jit.fast
def _draw_tile(
    words: np.ndarray,
    width: int,
    height: int,
    matrix: np.ndarray,
    spans: np.ndarray,
    gains: np.ndarray,
    out: np.ndarray,
) -> None:
    channels, out_height, out_width = out.shape
    row_bytes = width * channels
    places = np.empty(out_width, uint32)
    across, down = np.empty(out_width, float32), np.empty(out_width, float32)
    neighbours = np.empty((2, out_width), uint32)
    upper = np.empty((channels, out_width), float32)
    lower, blended = np.empty_like(upper), np.empty_like(upper)

    # Without rotation, shear or perspective every output row reads the same source columns, and
    # can often keep a source row that the one before it has already resampled.
    is_upright = matrix[0, 1] == 0 and matrix[1, 0] == 0 and matrix[2, 0] == 0 and matrix[2, 1] == 0
    upper_row = -2
    for step in range(out_height):
        y = step if matrix[1, 1] > 0 else out_height - 1 - step  # Walk the source downwards.
        start, count = spans[y, 0], spans[y, 1] - spans[y, 0]
        if count == 0:
            continue
        if is_upright:
            if upper_row < 0:
                _locate(matrix, start, y, count, width, 1, channels, places, across, down)
            v = min(max((matrix[1, 1] * y + matrix[1, 2]) / matrix[2, 2], 0.0), height - 1.0)
            row = int(v)
            down[:count] = v - row
            if row == upper_row + 1:
                upper, lower = lower, upper
            elif row != upper_row:
                _resample(words, row * row_bytes, places, across, count, neighbours, upper)
            if row != upper_row:
                below = min(row + 1, height - 1) * row_bytes
                _resample(words, below, places, across, count, neighbours, lower)
            upper_row = row
        else:
            _locate(matrix, start, y, count, width, height, channels, places, across, down)
            below = row_bytes if height > 1 else 0
            _resample(words, 0 * row_bytes, places, across, count, neighbours, upper)
            _resample(words, below, places, across, count, neighbours, lower)
        for channel in range(channels):
            _blend(upper[channel], lower[channel], down, count, blended[channel])
        _store(blended, count, gains, neighbours[0], out, y, start)


@jit.fast
def _locate(
    matrix: np.ndarray,
    start: int,
    y: int,
    count: int,
    width: int,
    height: int,
    channels: int,
    places: np.ndarray,
    across: np.ndarray,
    down: np.ndarray,
) -> None:
    """For a run of output pixels, find the byte of each top left source pixel and two weights."""
    du, dv, dw = float32(matrix[0, 0]), float32(matrix[1, 0]), float32(matrix[2, 0])
    u0 = float32(matrix[0, 0] * start + matrix[0, 1] * y + matrix[0, 2])
    v0 = float32(matrix[1, 0] * start + matrix[1, 1] * y + matrix[1, 2])
    w0 = float32(matrix[2, 0] * start + matrix[2, 1] * y + matrix[2, 2])
    last_u, last_v = float32(width - 1), float32(height - 1)
    last_top = float32(max(height - 2, 0))  # So that the row below is in the image too.
    for i in range(count):
        x = float32(int32(i))
        depth = max(dw * x + w0, float32(1e-20))
        u = min(max((du * x + u0) / depth, float32(0)), last_u)
        v = min(max((dv * x + v0) / depth, float32(0)), last_v)
        left, top = np.floor(u), min(np.floor(v), last_top)
        across[i], down[i] = u - left, v - top
        places[i] = (int32(top) * width + int32(left)) * channels


@jit.fast
def _resample(
    words: np.ndarray,
    first_byte: int,
    places: np.ndarray,
    across: np.ndarray,
    count: int,
    neighbours: np.ndarray,
    planes: np.ndarray,
) -> None:
    """Interpolate between each located pixel and the one to its right, into (C, W) `planes`."""
    left, right, channels = neighbours[0], neighbours[1], len(planes)
    for i in range(count):
        place = uint64(first_byte) + uint64(places[i])  # Unsigned: no check for a negative index.
        left[i], right[i] = words[place], words[place + uint64(channels)]
    for channel in range(channels):
        plane, shift = planes[channel], uint32(8 * channel & 31)
        for i in range(count):
            a = float32(int32(left[i] >> shift & 255))
            b = float32(int32(right[i] >> shift & 255))
            plane[i] = a + (b - a) * across[i]


@jit.fast
def _blend(
    upper: np.ndarray, lower: np.ndarray, down: np.ndarray, count: int, out: np.ndarray
) -> None:
    for i in range(count):
        out[i] = upper[i] + (lower[i] - upper[i]) * down[i]


@jit.fast
def _store(
    planes: np.ndarray,
    count: int,
    gains: np.ndarray,
    packed: np.ndarray,
    out: np.ndarray,
    y: int,
    start: int,
) -> None:
    """Recolour BGR or grey `planes`, and round them into a row of the RGB or grey output."""
    channels = len(planes)
    hue_gain, saturation_gain, value_gain = float32(gains[0]), float32(gains[1]), float32(gains[2])
    if channels == 1 or (hue_gain == 1 and saturation_gain == 1 and value_gain == 1):
        for channel in range(channels):
            plane, row = planes[channels - 1 - channel], out[channel, y, start:]
            for i in range(count):
                row[i] = int32(min(plane[i] * value_gain, float32(255)) + float32(0.5))
        return
    # One packed output, since older LLVMs give up on a loop with six arrays that might overlap.
    blue, green, red = planes[0], planes[1], planes[2]
    for i in range(count):
        packed[i] = _recolour(red[i], green[i], blue[i], hue_gain, saturation_gain, value_gain)
    for channel in range(3):
        row, shift = out[channel, y, start:], uint32(8 * channel & 31)
        for i in range(count):
            row[i] = packed[i] >> shift


@jit.inlined
def _recolour(
    red: float32,
    green: float32,
    blue: float32,
    hue_gain: float32,
    saturation_gain: float32,
    value_gain: float32,
) -> int32:
    """Multiply hue, saturation and value. Return the bytes R, G and B, from the lowest."""
    value = max(red, max(green, blue))
    chroma = value - min(red, min(green, blue))
    # Hue is in sixths of a turn: red at 0, green at 2 and blue at 4.
    lean, primary = red - green, float32(4)
    if value == green:
        lean, primary = blue - red, float32(2)
    if value == red:
        lean, primary = green - blue, float32(6) if green < blue else float32(0)
    hue = (primary + lean / max(chroma, float32(1e-6))) * hue_gain
    hue = hue - float32(6) if hue >= float32(6) else hue
    saturation = min(chroma / max(value, float32(1e-6)) * saturation_gain, float32(1))
    value = min(value * value_gain, float32(255))
    chroma = value * saturation
    return (
        _level(hue, float32(0), value, chroma)
        | _level(hue, float32(2), value, chroma) << 8
        | _level(hue, float32(4), value, chroma) << 16
    )


@jit.inlined
def _level(hue: float32, primary: float32, value: float32, chroma: float32) -> int32:
    """A channel is full within a sixth of a turn of its primary, and fades over the next sixth."""
    distance = abs(hue - primary)
    distance = min(distance, float32(6) - distance)
    fade = min(max(distance - float32(1), float32(0)), float32(1))
    return int32(value - chroma * fade + float32(0.5))
