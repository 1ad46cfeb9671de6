"""The CPU renderer's compiled loops.

They go through a sample row by row, and take a row in chunks of LANES pixels. A row's intermediate
values stay in the L1 cache, and each output byte is written to memory once. There are two loops, so
that the usual recipe need not compile the steps that it does not use.
"""

from __future__ import annotations

import numpy as np

from yolo_data.render.cpu_kernel.basic_loop import render_basic
from yolo_data.render.cpu_kernel.buffers import Output, new_scratch
from yolo_data.render.cpu_kernel.cells import tables_of
from yolo_data.render.cpu_kernel.full_loop import Extras, render_with_extras
from yolo_data.render.cpu_kernel.sampling import Bands
from yolo_data.render.scene import Scene

__all__ = ["Bands", "Extras", "render_scene"]


def render_scene(
    scene: Scene, extras: Extras | None, channels: tuple[int, ...], fill: int, out: np.ndarray
) -> None:
    """Render into contiguous (B, C, H, W) `out`, with the loop that has just the steps needed."""
    assert out.flags.c_contiguous and len(out) == len(scene.mix)
    _, band_count, height, width = out.shape
    output = Output(out.ctypes.data, band_count, height, width, width * out.itemsize)
    # The loops get only addresses. These two variables keep the memory alive meanwhile.
    _memory, scratch = new_scratch(scene.addresses.shape[1], out.shape[1:])
    _arrays, tables = tables_of(scene, channels, fill)
    # Given None, a loop is compiled without pasting.
    stencils = np.ascontiguousarray(scene.stencils) if scene.stencils.size else None
    if extras is None:
        render_basic(tables, stencils, scratch, output)
    else:
        render_with_extras(tables, stencils, scratch, output, extras)
