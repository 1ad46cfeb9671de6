"""Telling from their names which keypoints, or which classes, are each other's mirror images."""

from __future__ import annotations

import re
import string
from typing import Container, Iterator, Sequence


def _in_both_directions(pairs: dict[str, str]) -> dict[str, str]:
    return {**pairs, **{right: left for left, right in pairs.items()}}


_WORD = re.compile(r"[A-Z]+(?![a-z])|[A-Z]?[a-z]+|[^\W_A-Za-z]+")

_OTHER_KEYPOINT_SIDE = _in_both_directions({"left": "right", "l": "r"})
_KEYPOINT_SIDE = re.compile(r"left|right|\b[lr]")  # Also in `lefteye` and `lhip`.

# These count anywhere in a class name, as in `turnleft`.
_OTHER_SIDE = _in_both_directions(
    {
        "left": "right",
        "links": "rechts",
        "linke": "rechte",
        "gauche": "droit",
        "izquierd": "derech",
        "esquerd": "direit",
        "sinistr": "destr",
        "лев": "прав",
        "左": "右",
    }
)
_SIDE = re.compile("|".join(_OTHER_SIDE))
# These count only as whole words, so that `lock` is no partner of `rock`.
_OTHER_SHORT_SIDE = _in_both_directions({"l": "r", "lt": "rt", "lh": "rh", "lhs": "rhs"})
_BODY_PARTS = "ankle|arm|brow|ear|elbow|eye|foot|hand|hip|knee|leg|lung|shoe|shoulder|turn|wrist"
_JOINED_SIDE = re.compile(rf"\b([lr])(?=({_BODY_PARTS})s?\b)")  # As in `lhand`.
_LETTERS_OF_AN_ALPHABET = 10  # Among so many classes named by a letter, L and R are only letters.


def flip_idx_of(names: Sequence[str]) -> tuple[int, ...]:
    """Return the position of each keypoint's mirror image.

    The result is empty unless every name that has a side has exactly one partner, since a wrong
    guess would spoil the labels of flipped images.
    """
    keys = [" ".join(_words_in(name)) for name in names]
    position_of = {key: position for position, key in enumerate(keys)}
    partners = []
    for position, key in enumerate(keys):
        # One side at a time, since the R of `L_R_paw` stands for rear.
        mirrored = _swap_each_side(key, _KEYPOINT_SIDE, _OTHER_KEYPOINT_SIDE)
        found = [position_of[other] for other in mirrored if other in position_of]
        has_side = any(word in _OTHER_KEYPOINT_SIDE for word in key.split())
        if len(found) > 1 or (has_side and not found):
            return ()
        partners.append(found[0] if found else position)
    if len(position_of) < len(keys) or partners == list(range(len(keys))):
        return ()
    return tuple(partners)


def mirrored_pairs(names: Sequence[str]) -> list[tuple[int, int]]:
    """Return the positions of each two class names that differ only in their side or a number."""
    keys = [_class_key(name) for name in names]
    position_of = {key: position for position, key in enumerate(keys)}
    pairs = set()
    for position, key in enumerate(keys):
        for mirrored in _mirrored_class_keys(key, position_of):
            if mirrored in position_of and mirrored != key:
                partner = position_of[mirrored]
                pairs.add((min(position, partner), max(position, partner)))
    return sorted(pairs)


def _words_in(name: str) -> list[str]:
    """Split `left_eye`, `leftEye` and `Left Eye` alike, into lower case."""
    return [word.lower() for word in _WORD.findall(name)]


def _class_key(name: str) -> str:
    words = (word.strip(string.digits) for word in _words_in(name))
    key = " ".join(filter(None, words)).replace("droite", "droit")  # Both go with `gauche`.
    return _JOINED_SIDE.sub(r"\1 ", key)


def _swap_each_side(key: str, sides: re.Pattern[str], other_side: dict[str, str]) -> Iterator[str]:
    for side in sides.finditer(key):
        yield key[: side.start()] + other_side[side[0]] + key[side.end() :]


def _mirrored_class_keys(key: str, known: Container[str]) -> Iterator[str]:
    """Swap all sides at once, as `left_to_right` needs, and then each by itself."""
    yield _SIDE.sub(lambda side: _OTHER_SIDE[side[0]], key)
    yield from _swap_each_side(key, _SIDE, _OTHER_SIDE)
    words = key.split()
    for position, word in enumerate(words):
        if word in _OTHER_SHORT_SIDE:
            before, after = words[:position], words[position + 1 :]
            lettered = (" ".join([*before, letter, *after]) for letter in string.ascii_lowercase)
            if sum(other in known for other in lettered) < _LETTERS_OF_AN_ALPHABET:
                yield " ".join([*before, _OTHER_SHORT_SIDE[word], *after])
