"""Random numbers that depend on a position, and on nothing that ran before."""

from __future__ import annotations

from enum import IntEnum

import numpy as np


class Stream(IntEnum):
    """The purposes of random numbers. With a new stream, a new step changes no existing recipe."""

    ORDER = 0
    PARTNERS = 1  # The images that join a sample's first one.
    MOSAIC_CENTRE = 2
    WARP = 3
    FLIPS = 4
    COLOUR = 5
    MOSAIC = 6
    MIXUP = 7
    CUTOUT = 8
    PATCHES = 9  # Cutout's rectangles.
    WEIGHTS = 10
    GROUPS = 11  # The order of the shuffle groups in `image_order`.
    IN_BLOCK = 12  # The order of their images within a block.
    PASTE = 13
    ZOOM_OUT = 14
    IOU_CROP = 15
    TURNS = 16
    PHOTOMETRIC = 17
    COLOUR_MAP = 18
    HOOK = 19  # Seeds for the user's `augment` function.


class RandomStreams:
    """The random numbers of one position, such as an epoch and a block.

    It has no state: asking a stream twice gives the same numbers.
    """

    def __init__(self, seed: int, *position: int) -> None:
        self._seed, self._position = seed, position

    def of_layer(self, number: int) -> RandomStreams:
        """Return the streams of a sample's layer. Adding a layer changes no earlier one."""
        return RandomStreams(self._seed, *self._position, number) if number else self

    def uniform(self, stream: Stream, *shape: int) -> np.ndarray:
        """Return doubles in [0, 1), from raw PCG64 output, which numpy keeps across versions."""
        sequence = np.random.SeedSequence(self._seed, spawn_key=(*self._position, int(stream)))
        bits = np.random.PCG64(sequence).random_raw(shape)
        return (bits >> np.uint64(11)) * 2.0**-53

    def symmetric(self, stream: Stream, *shape: int) -> np.ndarray:
        """Return doubles in [-1, 1)."""
        return 2 * self.uniform(stream, *shape) - 1

    def seeds(self, stream: Stream, count: int) -> np.ndarray:
        """Return int64 seeds for other generators."""
        return (self.uniform(stream, count) * 2**53).astype(np.int64)

    def permutation(self, stream: Stream, length: int) -> np.ndarray:
        return np.argsort(self.uniform(stream, length), kind="stable")
