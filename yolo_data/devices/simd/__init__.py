"""Vectors of 16 lanes for Numba, which LLVM maps onto AVX-512, AVX2 or NEON.

Left to itself, LLVM vectorises only parts of a pixel loop, and which parts depends on its version.
A `Vector` value takes the usual operators, with another of its kind or with a number, and lives in
registers. Everything here works only inside compiled code, and checks no bounds.
"""

from yolo_data.devices.simd.memory import (
    gather,
    load,
    load_pixels,
    look_up_pairs,
    prefetch,
    store,
    store_bytes,
    store_floats,
)
from yolo_data.devices.simd.vectors import (
    LANES,
    Floats,
    Ints,
    clamped,
    dot_of_halves,
    full,
    lane_numbers,
    magnitude,
    negated_by,
    to_bytes,
    to_floats,
    to_ints,
    where,
)

__all__ = [
    "LANES",
    "Floats",
    "Ints",
    "clamped",
    "dot_of_halves",
    "full",
    "gather",
    "lane_numbers",
    "load",
    "load_pixels",
    "look_up_pairs",
    "magnitude",
    "negated_by",
    "prefetch",
    "store",
    "store_bytes",
    "store_floats",
    "to_bytes",
    "to_floats",
    "to_ints",
    "where",
]
