"""What the trials of the GPU's renderer and decoder share: a picture, and a judgement."""

from __future__ import annotations

from dataclasses import dataclass
from typing import NamedTuple, Sequence

import numpy as np

from yolo_data.layout.levels import TOP_LEVEL


class Tolerance(NamedTuple):
    levels: int  # By which a value may differ, out of 255.
    share_required: float  # Of the values, which must be that close.


@dataclass(frozen=True)
class Agreement:
    """How close a GPU's pixels are to the CPU's. The fields are keys of `doctor --json`."""

    part: str  # "renderer" or "decoder"
    case: str  # What was rendered or decoded.
    ok: bool
    levels: int
    share_within_levels: float
    share_required: float
    largest_difference: float  # In levels.

    @classmethod
    def of(cls, part: str, case: str, differences: np.ndarray, tolerance: Tolerance) -> Agreement:
        """Judge an array of differences in levels, among which a NaN counts as the largest."""
        levels, share_required = tolerance
        distances = np.fmin(np.abs(differences), TOP_LEVEL)
        share = int(np.count_nonzero(distances <= levels)) / distances.size
        largest = round(float(distances.max()), 1)
        return cls(part, case, share >= share_required, levels, share, share_required, largest)

    @property
    def figures(self) -> str:
        return (
            f"{self.share_within_levels:.2%} of the values are within {self.levels} levels of the "
            f"CPU's, where {self.share_required:.1%} must be"
        )


def worst_failure(agreements: Sequence[Agreement]) -> Agreement | None:
    failures = [agreement for agreement in agreements if not agreement.ok]
    return min(failures, key=lambda agreement: agreement.share_within_levels, default=None)


def waves(wh: Sequence[int], channels: int, wavelength: float, seed: int) -> np.ndarray:
    """Return (H, W, C) values from -1 to 1, with ripples along x and y that differ by channel.

    The ripples are between one and two times `wavelength` pixels long.
    """
    rng = np.random.default_rng(seed)
    ripples = []
    for length in wh:
        turns = np.arange(length)[:, None] / (wavelength * rng.uniform(1, 2, channels))
        ripples.append(np.sin(2 * np.pi * (turns + rng.uniform(size=channels))) / 2)
    across, down = ripples
    return np.asarray(down[:, None] + across, np.float32)
