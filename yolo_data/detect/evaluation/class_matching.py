"""Telling which of a dataset's classes a detector means."""

from __future__ import annotations

import re
from typing import Any, Mapping, NamedTuple, Sequence

import numpy as np

from yolo_data.errors import DataError, warn
from yolo_data.support.wording import quoted

_BACKGROUND = re.compile(r"[\W_]*(background|bg)?[\W_]*")


class Classes(NamedTuple):
    """A detector's classes."""

    names: Sequence[str]
    in_dataset: np.ndarray | None  # The dataset's class for each, or -1. None matches by number.

    def first_torchvision_label(self) -> int:
        """Return the label of the first name: 0 if it stands for the background, and else 1."""
        if self.in_dataset is None:
            return 1
        first, *others = (name.casefold() for name in self.names)
        if self.in_dataset[0] >= 0 and first not in others:
            return 1
        if _BACKGROUND.fullmatch(first):
            return 0
        if "background" in first:
            raise DataError(
                f"The first of the names, {quoted(self.names[0])}, may be a class or torchvision's "
                "background. Give names as a dict from label to name, whose keys start at 1."
            )
        return 1


def listed_names(names: Sequence[str] | Mapping[int, str]) -> tuple[str, ...]:
    if not isinstance(names, Mapping):
        return tuple(map(str, names))
    by_number = {int(number): str(name) for number, name in names.items()}
    return tuple(by_number.get(number, "") for number in range(max(by_number, default=-1) + 1))


def carried_names(detections: Any, dataset_names: Sequence[str]) -> tuple[str, ...] | None:
    """Return the names in Ultralytics' Results, unless it has only made them up."""
    if not isinstance(detections, (list, tuple)) or not detections:
        return None
    given = getattr(detections[0], "names", None)
    if not isinstance(given, (Mapping, list)):  # A tensor's `names` are a tuple.
        return None
    names = listed_names(given)
    are_numbers = all(name in (str(n), f"class{n}") for n, name in enumerate(names))
    return None if are_numbers and not set(names) >= set(dataset_names) else names


def matched(names: Sequence[str], dataset_names: Sequence[str]) -> Classes:
    if tuple(names) == tuple(dataset_names):  # Two classes may share a name.
        return Classes(names, np.arange(len(names)))
    number_of = {name: number for number, name in enumerate(dataset_names)}
    # Case may tell two classes apart, as for letters, so it is overlooked only for the others.
    unmatched = {name.casefold(): number_of[name] for name in sorted(set(number_of) - set(names))}
    class_of = [number_of.get(name, unmatched.get(name.casefold(), -1)) for name in names]
    known = set(class_of)
    unknown = [name for number, name in enumerate(dataset_names) if number not in known]
    if len(unknown) == len(dataset_names):
        raise DataError(
            f"The detector has none of the dataset's classes, such as {unknown[:3]}. Its own are "
            f"such as {list(names[:3])}. Pass Evaluator as names what the dataset calls them."
        )
    if unknown:
        warn(
            f"The detector lacks {len(unknown)} of the dataset's classes, such as {unknown[:3]}. "
            "Their boxes count as missed."
        )
    return Classes(names, np.array(class_of, np.int64))
