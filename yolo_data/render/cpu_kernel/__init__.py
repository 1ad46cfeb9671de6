"""The CPU renderer's compiled loops."""

from __future__ import annotations

import numpy as np

from yolo_data.render.cpu_kernel.basic_loop import draw_pictures
from yolo_data.render.cpu_kernel.buffers import Output, new_scratch
from yolo_data.render.cpu_kernel.cells import tables_of
from yolo_data.render.cpu_kernel.full_loop import Extras, draw_with_extras
from yolo_data.render.scene import Scene


def render_scene(
    scene: Scene, extras: Extras | None, channels: tuple[int, ...], fill: int, out: np.ndarray
) -> None:
    """Draw into contiguous (B, C, H, W) `out`, with the loop that has just the steps needed."""
    assert out.flags.c_contiguous and len(out) == len(scene.mix)
    _, band_count, height, width = out.shape
    output = Output(out.ctypes.data, band_count, height, width, width * out.itemsize)
    _memory, scratch = new_scratch(scene.addresses.shape[1], out.shape[1:])
    _arrays, tables = tables_of(scene, channels, fill)
    # Given None, a loop is compiled without pasting.
    stencils = np.ascontiguousarray(scene.stencils) if scene.stencils.size else None
    if extras is None:
        draw_pictures(tables, stencils, scratch, output)
    else:
        draw_with_extras(tables, stencils, scratch, output, extras)
