"""What an LVIS file says beyond COCO's: for which classes each image was searched."""

from __future__ import annotations

from collections import Counter
from typing import Any, NamedTuple, Sequence

import numpy as np

from yolo_data.detect.objects import Objects, pair_keys
from yolo_data.index.formats.coco import Document, key_of
from yolo_data.index.parts import NO_CLASS
from yolo_data.index.source import CocoIds
from yolo_data.storage.textfiles import parse_json, read_text
from yolo_data.support import limits

FREQUENCIES = {"r": "rare", "c": "common", "f": "frequent"}
_ABSENT, _INCOMPLETE = "neg_category_ids", "not_exhaustive_category_ids"


class LvisRules(NamedTuple):
    images: np.ndarray  # (N,) int64, those that follow these rules. A mix may have others.
    complete: np.ndarray  # The `pair_keys` of each image and class whose objects all have a label.
    frequencies: dict[int, str]  # By class: "rare", "common" or "frequent".

    @classmethod
    def joined(cls, parts: Sequence[LvisRules]) -> LvisRules:
        return cls(
            np.concatenate([part.images for part in parts]),
            np.concatenate([part.complete for part in parts]),
            {key: word for part in reversed(parts) for key, word in part.frequencies.items()},
        )

    def may_be_unlabelled(self, images: np.ndarray, classes: np.ndarray) -> np.ndarray:
        """Say of each detection whether it may be right although no true object matches it."""
        is_complete = np.isin(pair_keys(images, classes), self.complete)
        return np.asarray(np.isin(images, self.images) & ~is_complete)


def lvis_rules(
    document: Document, ids: CocoIds, images: np.ndarray, objects: Objects, class_of: np.ndarray
) -> LvisRules | None:
    """`objects` have the classes of `ids`, and `class_of` gives the index's for each of those."""
    entries = [document.images.get(key_of(image_id), {}) for image_id in ids.image_ids]
    if not any(_ABSENT in entry or _INCOMPLETE in entry for entry in entries):
        return None
    places = {key_of(key): place for place, key in enumerate(ids.category_ids) if key is not None}

    def classes_under(name: str, entry: dict[str, Any]) -> set[int]:
        keys = map(key_of, entry[name]) if isinstance(entry.get(name), list) else ()
        return {places[key] for key in keys if key in places}

    searched = {image: classes_under(_ABSENT, entry) for image, entry in zip(images, entries)}
    for image, place in zip(objects.images.tolist(), objects.classes.tolist()):
        searched[image].add(place)
    # Classes that were merged are complete only where each of them is.
    new_classes = class_of.tolist()
    members, complete = Counter(new_classes[place] for place in places.values()), []
    for image, entry in zip(images, entries):
        found = Counter(new_classes[p] for p in searched[image] - classes_under(_INCOMPLETE, entry))
        complete += [(image, c) for c in found if c != NO_CLASS and found[c] == members[c]]
    letters = _frequency_letters(document.path)
    frequencies = {}
    for letter, word in FREQUENCIES.items():  # A merged class is as frequent as its most frequent.
        frequencies.update(
            {new_classes[places[k]]: word for k in places if letters.get(k) == letter}
        )
    return LvisRules(images, pair_keys(*np.reshape(complete, (-1, 2)).T), frequencies)


def _frequency_letters(path: str) -> dict[str, Any]:
    def without_annotations(item: dict[str, Any]) -> Any:
        return None if "category_id" in item and "image_id" in item else item

    content = parse_json(read_text(path, limits.JSON_BYTES), path, without_annotations)
    return {key_of(item["id"]): item.get("frequency") for item in content.get("categories") or []}
