"""What an LVIS file says beyond COCO's: for which classes each image was searched."""

from __future__ import annotations

from collections import Counter, defaultdict
from typing import Any, NamedTuple, Sequence

import numpy as np

from yolo_data.index.parts import NO_CLASS, CocoIds
from yolo_data.reading.formats.coco.annotations import is_annotation, key_of
from yolo_data.reading.formats.coco.document import Document
from yolo_data.reading.formats.coco.ground_truth import places_of
from yolo_data.storage.files import read_text
from yolo_data.storage.textfiles import parse_json
from yolo_data.support import limits

FREQUENCIES = {"r": "rare", "c": "common", "f": "frequent"}
ABSENT, INCOMPLETE = "neg_category_ids", "not_exhaustive_category_ids"


class LvisRules(NamedTuple):
    # By image, the classes whose objects all have a label there. A mix may have other images too.
    complete: dict[int, set[int]]
    frequencies: dict[int, str]  # By class, a key of FREQUENCIES.

    @classmethod
    def joined(cls, parts: Sequence[LvisRules]) -> LvisRules:
        return cls(
            {image: classes for part in parts for image, classes in part.complete.items()},
            {key: letter for part in reversed(parts) for key, letter in part.frequencies.items()},
        )

    def may_be_unlabelled(self, images: np.ndarray, classes: np.ndarray) -> np.ndarray:
        """Say of each detection whether it may be right although no true object matches it."""
        pairs = [(image, c) for image, found in self.complete.items() for c in found]
        known = np.reshape(np.array(pairs, np.int64), (-1, 2))
        is_complete = np.isin(images * 2**32 + classes, known[:, 0] * 2**32 + known[:, 1])
        return np.asarray(np.isin(images, list(self.complete)) & ~is_complete)


def is_lvis(document: Document) -> bool:
    return any(ABSENT in entry or INCOMPLETE in entry for entry in document.images.values())


def lvis_rules(
    document: Document, ids: CocoIds, images: Sequence[int], class_of: Sequence[int]
) -> LvisRules:
    """`images` and `class_of` give the index's number for each image and category in `ids`."""
    names = {key: category.name for key, category in document.categories.items()}
    places = dict(zip(names, places_of(names, ids.category_ids, names).tolist()))
    places = {key: place for key, place in places.items() if place >= 0}

    def places_in(keys: Any) -> set[int]:
        listed = map(key_of, keys) if isinstance(keys, list) else ()
        return {places[key] for key in listed if key in places}

    annotations, present = document.annotations, defaultdict(list)
    image_keys, category_keys = list(annotations.image_codes), list(annotations.category_codes)
    for image_code, category_code in annotations.table()[document.rows, :2].astype(int).tolist():
        present[image_keys[image_code]].append(category_keys[category_code])
    # Classes that were merged are complete only where each of them is.
    members, complete = Counter(class_of[place] for place in set(places.values())), {}
    for image, key in zip(images, map(key_of, ids.image_ids)):
        entry = document.images.get(key, {})
        searched = places_in(present[key]) | places_in(entry.get(ABSENT))
        found = Counter(class_of[place] for place in searched - places_in(entry.get(INCOMPLETE)))
        complete[image] = {c for c in found if c != NO_CLASS and found[c] == members[c]}
    letters, frequencies = _frequency_letters(document.path), {}
    for letter in FREQUENCIES:  # A merged class is as frequent as its most frequent member.
        frequencies.update({class_of[places[k]]: letter for k in places if letters[k] == letter})
    return LvisRules(complete, frequencies)


def _frequency_letters(path: str) -> dict[str, Any]:
    def without_annotations(item: dict[str, Any]) -> Any:
        return None if is_annotation(item) else item

    content = parse_json(read_text(path, limits.JSON_BYTES), path, without_annotations)
    return {key_of(item["id"]): item.get("frequency") for item in content.get("categories") or []}
