"""Telling from their names which keypoints are each other's mirror images."""

from __future__ import annotations

import re
from typing import Sequence

_WORD = re.compile(r"[A-Z]+(?![a-z])|[A-Z]?[a-z]+|[^\W_A-Za-z]+")
_SIDE = re.compile(r"left|right|\b[lr]")  # Also in `lefteye` and `lhip`.
_OTHER_SIDE = {"left": "right", "right": "left", "l": "r", "r": "l"}


def words_in(name: str) -> list[str]:
    """Split `left_eye`, `leftEye` and `Left Eye` alike, into lower case."""
    return [word.lower() for word in _WORD.findall(name)]


def flip_idx_of(names: Sequence[str]) -> tuple[int, ...]:
    """Return nothing unless every name that has a side has one partner, since a guess would lie."""
    keys = [" ".join(words_in(name)) for name in names]
    places, partners = {key: place for place, key in enumerate(keys)}, []
    for place, key in enumerate(keys):
        # One side at a time, since the R of `L_R_paw` stands for rear.
        mirrored = (
            key[: side.start()] + _OTHER_SIDE[side[0]] + key[side.end() :]
            for side in _SIDE.finditer(key)
        )
        found = [places[other] for other in mirrored if other in places]
        if len(found) > 1 or (not found and _OTHER_SIDE.keys() & key.split()):
            return ()
        partners += found or [place]
    is_sound = len(places) == len(keys) and partners != list(range(len(keys)))
    return tuple(partners) if is_sound else ()
