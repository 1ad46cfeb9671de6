"""The CPU kernel's paths, on random scenes, against a loop that takes one pixel at a time."""

import ctypes
import mmap

import llvmlite.binding as llvm
import numpy as np
import pytest
from llvmlite import ir

from tests.helpers import finish, python, texture
from yolo_data.devices.simd import memory
from yolo_data.pixels.pool import READ_PAST_END
from yolo_data.render import Scene
from yolo_data.render.cpu_kernel.loops import render_scene

# Source pixels for each output pixel. Past 2, an upright cell takes the general path.
STEPS = [0.03, 0.7, 1, 1.3, 1.999, 2, 2.001, 5]


def between_guards(image, at_end, spare=READ_PAST_END):
    """Return a copy that touches memory that cannot be read, so that a stray load is a crash."""
    page, size = mmap.PAGESIZE, image.size + spare
    length = -(-size // page) * page
    memory = np.frombuffer(mmap.mmap(-1, length + 2 * page), np.uint8)
    for guard in (0, page + length):
        assert not ctypes.CDLL(None).mprotect(ctypes.c_void_p(memory.ctypes.data + guard), page, 0)
    placed = memory[page + at_end * (length - size) :][: image.size].reshape(image.shape)
    placed[...] = image
    return placed


def rendered(image, matrix, output_wh):
    height, width, channels = image.shape
    scene = {
        "canvas_from_pixel": matrix[None, None],
        "mix": np.zeros(1),
        "gains": np.ones((1, 3)),
        "patches": np.zeros((1, 0, 7), np.int64),
        "windows": np.array([[[0.0, 0, width, height]]]),
        "source_from_canvas": np.array([[[1, 1, -0.5, -0.5]]]),
        "source_wh": np.array([[[width, height]]]),
        "addresses": np.array([[image.ctypes.data]]),
        "stencils": np.zeros((1, 0, 1, 2), np.uint8),
    }
    out = between_guards(np.empty((1, channels, *output_wh[::-1]), np.uint8), at_end=True, spare=0)
    unused = dict.fromkeys(["distortions", "colour_maps", "taps"])
    render_scene(Scene(**scene, **unused), None, tuple(range(channels)), 114, out)
    return out[0].transpose(1, 2, 0)[..., ::-1]


def sampled(image, matrix, output_wh):
    height, width, channels = image.shape
    out = np.full((*output_wh[::-1], channels), 114.0)
    for y, x in np.ndindex(*output_wh[::-1]):
        u, v, _ = matrix @ (x, y, 1)
        if 0 <= u < width and 0 <= v < height:
            u, v = min(max(u - 0.5, 0), width - 1), min(max(v - 0.5, 0), height - 1)
            left, top, right, bottom = int(u), int(v), int(np.ceil(u)), int(np.ceil(v))
            rows = image[:, left] * (1 - u % 1) + image[:, right] * (u % 1)
            out[y, x] = rows[top] * (1 - v % 1) + rows[bottom] * (v % 1)
    return out


@pytest.mark.parametrize("step", STEPS)
@pytest.mark.parametrize("seed", range(8))
def test_any_scale_flip_and_shift_matches_a_plain_loop(step, seed):
    rng = np.random.default_rng([seed, STEPS.index(step)])
    wh, output_wh = rng.integers(1, (150, 12)), rng.integers(1, (100, 12)).tolist()
    image = between_guards(texture(*wh.tolist(), seed)[..., : 1 + 2 * (seed % 2)], seed // 2 % 2)
    is_whole_shift = step == 1 and seed < 4
    steps = step * (np.ones(2) if is_whole_shift else rng.choice([-1, 1], 2))
    shift = wh * rng.uniform(size=2) - steps * output_wh * rng.uniform(size=2)
    shift = np.floor(shift) + 0.5 if is_whole_shift else shift
    matrix = np.array([[steps[0], 0, shift[0]], [0, steps[1], shift[1]], [0, 0, 1]])
    errors = rendered(image, matrix, output_wh) - sampled(image, matrix, output_wh)
    assert np.abs(errors).max() < 0.52


@pytest.mark.slow
@pytest.mark.parametrize("shuffle", ["none", "ssse3", "avx2", "avx512bw"])
def test_each_processors_byte_shuffle_draws_the_same(tmp_path, monkeypatch, shuffle):
    if shuffle != "none" and not llvm.get_host_cpu_features().get(shuffle):
        pytest.skip(f"this processor lacks {shuffle}")
    monkeypatch.setenv("NUMBA_CPU_NAME", "generic")
    monkeypatch.setenv("NUMBA_CPU_FEATURES", "" if shuffle == "none" else f"+{shuffle}")
    monkeypatch.setenv("NUMBA_CACHE_DIR", str(tmp_path))
    program = (
        f"import {__name__} as t\n"
        "for step in t.STEPS:\n"
        "    for seed in (1, 3, 5, 7):\n"
        "        t.test_any_scale_flip_and_shift_matches_a_plain_loop(step, seed)"
    )
    status, _, errors = finish(python("-c", program))
    assert status == 0, errors


def test_the_byte_shuffle_compiles_to_table_look_ups_on_arm():
    triple, vector = "arm64-apple-darwin", ir.VectorType(ir.IntType(8), 64)
    llvm.initialize_all_targets(), llvm.initialize_all_asmprinters()
    function = ir.Function(ir.Module(), ir.FunctionType(vector, [vector] * 3), "shuffle")
    builder = ir.IRBuilder(function.append_basic_block())
    builder.ret(memory._looked_up(builder, *function.args, triple, []))
    machine = llvm.Target.from_triple(triple).create_target_machine()
    assert machine.emit_assembly(llvm.parse_assembly(str(function.module))).count("tbl") == 4
