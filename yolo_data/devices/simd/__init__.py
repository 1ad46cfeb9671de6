"""Vectors of 16 lanes for Numba, which LLVM maps onto AVX-512, AVX2 or NEON.

Left to itself, LLVM vectorises only parts of a pixel loop, and which parts depends on its version.
A `Vector` value takes the usual operators, with another of its kind or with a number, and lives in
registers. The functions of `vectors` and `memory` work only in compiled code, and check no bounds.
"""
