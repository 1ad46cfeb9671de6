"""The forms in which the CPU renderer holds one row of a sample, and the way out to the batch.

A row is cut into blocks of LANES pixels, counted from the output's left edge.
"""

from __future__ import annotations

from typing import NamedTuple, Tuple

from yolo_data.devices import jit
from yolo_data.devices.simd.memory import Pointer, fill_bytes, stream_bytes
from yolo_data.devices.simd.vectors import LANES, Floats

Span = Tuple[int, int]  # The first column, and the one after the last.
Pixels = Tuple[Floats, Floats, Floats]
# Levels as floats. Block b has a vector for each of C channels, from item b * C on, blue first.
Row = Pointer


class Planes(NamedTuple):
    """A finished row, as the batch has it. Each plane has a vector to spare at its end."""

    address: int
    pitch: int  # Bytes from one channel's plane to the next. Red is the first.
    channels: int
    width: int


class Output(NamedTuple):
    """Contiguous (B, C, H, W) memory of a batch."""

    address: int
    channels: int
    height: int
    width: int
    row_bytes: int


@jit.inlined
def blocks_of(span: Span) -> range:
    return range(span[0] // LANES, (span[1] + LANES - 1) // LANES)


@jit.inlined
def vectors_of(span: Span, channels: int) -> range:
    """Number the items of a Row that hold any of a span."""
    return range(span[0] // LANES * channels, (span[1] + LANES - 1) // LANES * channels)


@jit.inlined
def pixels_at(row: Row, block: int) -> Pixels:
    return row[3 * block], row[3 * block + 1], row[3 * block + 2]


@jit.inlined
def store_pixels(row: Row, block: int, pixels: Pixels) -> None:
    row[3 * block], row[3 * block + 1], row[3 * block + 2] = pixels


@jit.inlined
def fill_row(row: Row, channels: int, span: Span, blank: Row) -> None:
    """Repeat the first block of `blank`."""
    for block in blocks_of(span):
        for channel in range(channels):
            row[block * channels + channel] = blank[channel]


@jit.inlined
def fill_beside(planes: Planes, span: Span, level: int) -> None:
    if span[1] - span[0] == planes.width:
        return
    for channel in range(planes.channels):
        plane = planes.address + channel * planes.pitch
        fill_bytes(plane, level, span[0])
        fill_bytes(plane + span[1], level, planes.width - span[1])


@jit.inlined
def write_out(planes: Planes, sample: int, y: int, out: Output) -> None:
    """Copy a finished row into the batch."""
    for channel in range(planes.channels):
        target = out.address + ((sample * out.channels + channel) * out.height + y) * out.row_bytes
        stream_bytes(target, planes.address + channel * planes.pitch, out.row_bytes)
