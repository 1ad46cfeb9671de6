"""The page's sections on classes: their shares of each split, and examples of each."""

from __future__ import annotations

from collections import defaultdict
from typing import Iterator, NamedTuple, Sequence
from xml.etree.ElementTree import Element

import numpy as np

from yolo_data.check.markup import bar, image, tag
from yolo_data.check.pictures import Pictures
from yolo_data.check.report import SplitReport
from yolo_data.index import Index, with_joined_classes
from yolo_data.layout.levels import ValueRange
from yolo_data.support.parallel import map_with_progress
from yolo_data.support.wording import counted

_MOST_CLASSES = 2000
_MOST_CROPS, _MOST_CROPS_OF_A_CLASS = 600, 5


class _Example(NamedTuple):
    class_id: int
    split: int
    image_id: int
    row: int


def class_sections(splits: Sequence[SplitReport]) -> Iterator[Element]:
    indexes = with_joined_classes([split.index for split in splits])
    names = indexes[0].names
    counts = np.array(
        [np.bincount(index.box_rows[:, 0].astype(int), minlength=len(names)) for index in indexes]
    )
    if not counts.any():
        return
    commonest = np.argsort(-counts.sum(axis=0), kind="stable")
    yield tag("h2", "Class shares")
    yield tag("p", "Each class's boxes, and their share of the split's boxes.", css="quiet")
    yield _shares([split.name for split in splits], names, counts, commonest[:_MOST_CLASSES])
    yield from _remark_on_cut(len(names), _MOST_CLASSES)

    shown = commonest[counts.sum(axis=0)[commonest] > 0]
    yield tag("h2", "Gallery")
    yield tag("p", "Random boxes of each class. Point at one to see its file.", css="quiet")
    yield _gallery(indexes, splits[0].value_range, shown[:_MOST_CROPS].tolist(), counts.sum(axis=0))
    yield from _remark_on_cut(len(shown), _MOST_CROPS)


def _remark_on_cut(count: int, most: int) -> Iterator[Element]:
    if count > most:
        yield tag("p", f"These are the commonest {most} of {count} classes.", css="quiet")


def _shares(
    splits: Sequence[str], names: Sequence[str], counts: np.ndarray, order: np.ndarray
) -> Element:
    shares = counts / counts.sum(axis=1, keepdims=True).clip(min=1)
    titles = [tag("th", split) for split in splits]
    for title in titles:
        title.set("colspan", "3")
    rows, largest = [], shares.max()
    for class_id in order:
        row = tag("tr", tag("th", names[class_id]))
        for split, count, share in zip(splits, counts[:, class_id], shares[:, class_id]):
            css = "number" if count else "number error"
            cells = tag("td", f"{count:,}", css=css), tag("td", f"{share:.1%}", css=css)
            row.extend([*cells, bar(share / largest, split)])
        rows.append(row)
    head = tag("thead", tag("tr", tag("th", "Class"), *titles))
    return tag("div", tag("table", head, tag("tbody", *rows)), css="shares")


def _gallery(
    indexes: Sequence[Index], value_range: ValueRange, classes: list[int], totals: np.ndarray
) -> Element:
    pictures = [Pictures(index, value_range) for index in indexes]

    each = min(_MOST_CROPS // len(classes), _MOST_CROPS_OF_A_CLASS)
    examples = list(_examples(indexes, classes, each))
    by_image = defaultdict(list)  # So that an image is decoded once.
    for example in examples:
        by_image[example.split, example.image_id].append(example)

    def drawn(in_image: list[_Example]) -> dict[_Example, Element]:
        split, image_id = in_image[0].split, in_image[0].image_id
        crops = pictures[split].crops(image_id, [example.row for example in in_image])
        path = indexes[split].path(image_id)
        return {example: image(crop, path) for example, crop in zip(in_image, crops)}

    elements: dict[_Example, Element] = {}
    for more in map_with_progress(drawn, list(by_image.values()), "Drawing"):
        elements.update(more)
    groups = {
        class_id: tag(
            "div", tag("h3", f"{indexes[0].names[class_id]} ({counted(totals[class_id], 'box')})")
        )
        for class_id in classes
    }
    for example in examples:
        if example in elements:
            groups[example.class_id].append(elements[example])
    return tag("div", *groups.values(), css="gallery")


def _examples(indexes: Sequence[Index], classes: list[int], each: int) -> Iterator[_Example]:
    """Draw boxes from all splits alike. The same dataset always shows the same ones."""
    starts = np.cumsum([0, *(len(index.box_rows) for index in indexes)])
    shuffled = np.random.default_rng(0).permutation(starts[-1])
    class_ids = np.concatenate([index.box_rows[:, 0] for index in indexes])[shuffled].astype(int)
    order = np.argsort(class_ids, kind="stable")
    edges = np.searchsorted(class_ids[order], range(len(indexes[0].names) + 1))
    for class_id in classes:
        for place in shuffled[order[edges[class_id] : edges[class_id + 1]][:each]]:
            split = int(np.searchsorted(starts, place, "right")) - 1
            row = int(place - starts[split])
            image_id = int(indexes[split].images_of(row))
            yield _Example(class_id, split, image_id, row)
