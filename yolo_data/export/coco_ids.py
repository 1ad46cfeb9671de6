"""The ids of a COCO export: those of its source where they can stay, and otherwise new ones."""

from __future__ import annotations

from itertools import count
from typing import Any, Mapping, Sequence

from yolo_data.reading.formats.coco import key_of
from yolo_data.reading.formats.coco.document import in_order_of_ids
from yolo_data.reading.formats.coco.originals import Originals
from yolo_data.support.log import inform


def distinct_ids(ids: Sequence[Any], what: str) -> list[Any]:
    """Keep ids that are all different, and give a new one for each None."""
    if _has_repeats(ids):
        inform(f"Some {what} have the same id, so all get new ones.")
        return _numbered(len(ids))
    return _filled(ids)


def category_ids(originals: Mapping[str, Originals], class_count: int) -> dict[str, list[Any]]:
    """Return each split's ids. A reader orders the classes by those of train, if there is one."""
    stated = {
        split: [found.categories.get(class_id, {}).get("id") for class_id in range(class_count)]
        for split, found in originals.items()
    }
    first_stated = [next((i for i in ids if i is not None), None) for ids in zip(*stated.values())]
    usual = _filled(first_stated)
    chosen = {
        split: [other if given is None else given for given, other in zip(ids, usual)]
        for split, ids in stated.items()
    }
    leading = [chosen["train"]] if "train" in chosen else chosen.values()
    keys = [list(map(key_of, ids)) for ids in leading]
    if any(map(_has_repeats, chosen.values())) or any(k != in_order_of_ids(k) for k in keys):
        inform(
            "The categories get new ids, since their own would put the classes in another order."
        )
        return dict.fromkeys(originals, _numbered(class_count))
    return chosen


def _numbered(length: int) -> list[Any]:
    return list(range(1, length + 1))  # pycocotools takes 0 for no match.


def _filled(ids: Sequence[Any]) -> list[Any]:
    keys = (key_of(given) for given in ids if given is not None)
    new_ids = count(max((int(key) for key in keys if key.isdecimal()), default=0) + 1)
    return [next(new_ids) if given is None else given for given in ids]


def _has_repeats(ids: Sequence[Any]) -> bool:
    keys = [key_of(given) for given in ids if given is not None]
    return len(set(keys)) < len(keys)
