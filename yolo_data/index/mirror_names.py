"""Telling from their names which keypoints are each other's mirror images."""

from __future__ import annotations

import re
import string
from typing import Iterator, Sequence

_WORD = re.compile(r"[A-Z]+(?![a-z])|[A-Z]?[a-z]+|[^\W_A-Za-z]+")
_KEYPOINT_SIDE = re.compile(r"left|right|\b[lr]")  # Also in `lefteye` and `lhip`.
_OTHER_KEYPOINT_SIDE = {"left": "right", "right": "left", "l": "r", "r": "l"}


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
            key[: side.start()] + _OTHER_KEYPOINT_SIDE[side[0]] + key[side.end() :]
            for side in _KEYPOINT_SIDE.finditer(key)
        )
        found = [places[other] for other in mirrored if other in places]
        if len(found) > 1 or (not found and _OTHER_KEYPOINT_SIDE.keys() & key.split()):
            return ()
        partners += found or [place]
    is_sound = len(places) == len(keys) and partners != list(range(len(keys)))
    return tuple(partners) if is_sound else ()


def _both_ways(*pairs: tuple[str, str]) -> dict[str, str]:
    return {**dict(pairs), **{right: left for left, right in pairs}}


# These count anywhere in a name, as in `turnleft`.
_OTHER_SIDE = _both_ways(
    *[("left", "right"), ("links", "rechts"), ("linke", "rechte"), ("gauche", "droit")],
    *[("izquierd", "derech"), ("esquerd", "direit"), ("sinistr", "destr"), ("лев", "прав")],
    ("左", "右"),
)
_SIDE = re.compile("|".join(_OTHER_SIDE))
# These count only as words of their own, so that `lock` is no partner of `rock`.
_OTHER_SHORT_SIDE = _both_ways(("l", "r"), ("lt", "rt"), ("lh", "rh"), ("lhs", "rhs"))
_BODY_PARTS = "ankle|arm|brow|ear|elbow|eye|foot|hand|hip|knee|leg|lung|shoe|shoulder|turn|wrist"
_JOINED_SIDE = re.compile(rf"\b([lr])(?=({_BODY_PARTS})s?\b)")  # As in `lhand`.
_LETTERS_OF_AN_ALPHABET = 10


def mirrored_pairs(names: Sequence[str]) -> list[tuple[int, int]]:
    """Return the places of each two names that differ only in their side, and perhaps a number."""
    keys = [_key_of(name) for name in names]
    places = {key: place for place, key in enumerate(keys)}
    pairs = set()
    for place, key in enumerate(keys):
        for mirrored in _mirror_images(key, places):
            if mirrored in places and mirrored != key:
                pairs.add((min(place, places[mirrored]), max(place, places[mirrored])))
    return sorted(pairs)


def _key_of(name: str) -> str:
    words = (word.strip(string.digits) for word in words_in(name))
    key = " ".join(filter(None, words)).replace("droite", "droit")  # Both go with `gauche`.
    return _JOINED_SIDE.sub(r"\1 ", key)


def _mirror_images(key: str, known: dict[str, int]) -> Iterator[str]:
    """Swap all sides at once, as `left_to_right` needs, and then each by itself."""
    yield _SIDE.sub(lambda side: _OTHER_SIDE[side[0]], key)
    for side in _SIDE.finditer(key):
        yield key[: side.start()] + _OTHER_SIDE[side[0]] + key[side.end() :]
    words = key.split()
    for place, word in enumerate(words):
        if word not in _OTHER_SHORT_SIDE:
            continue
        before, after = words[:place], words[place + 1 :]
        letters = sum(" ".join([*before, each, *after]) in known for each in string.ascii_lowercase)
        if letters < _LETTERS_OF_AN_ALPHABET:
            yield " ".join([*before, _OTHER_SHORT_SIDE[word], *after])
