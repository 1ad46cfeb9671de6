"""A report as one HTML page: its thumbnails and its figures, for `templates/check.html`."""

from __future__ import annotations

from collections import defaultdict
from typing import Any, Iterator, Mapping, NamedTuple, Sequence

import numpy as np
from PIL import Image, ImageDraw, ImageOps

from yolo_data.check.leaks import Leak
from yolo_data.check.statistics import SplitReport
from yolo_data.imaging.decoding import UndecodableError
from yolo_data.imaging.overlays import colour_of, draw_box, draw_keypoints, draw_polygon
from yolo_data.index import Index, with_joined_classes
from yolo_data.layout.boxes import pixel_corners
from yolo_data.layout.letterbox import OutputSize
from yolo_data.layout.levels import ValueRange
from yolo_data.pixels.decoder import DecodedForm, HostDecoder
from yolo_data.support.parallel import map_with_progress
from yolo_data.support.wording import capitalised, counted

_MOST_THUMBNAILS = 12  # For each kind of problem.
_MOST_ROWS = 500  # The JSON report lists everything.
_MOST_CLASSES = 2000
_MOST_CROPS, _MOST_CROPS_OF_A_CLASS = 600, 5
_DECODED_SIDE = 1280  # Enough for a crop of a small object.
_THUMBNAIL_SIDE, _MARGIN = 232, 12  # The margin shows a box that leaves its image.
_CROP_SIDE, _CROP_OVER_BOX = 100, 1.35
_RED, _BACKGROUND = (255, 0, 0), (232, 234, 240)
_RING_RADIUS = 12


def page_contents(
    splits: Sequence[SplitReport], shared: Sequence[tuple[str, str]], leaks: Sequence[Leak]
) -> dict[str, Any]:
    """Return the template's variables. `shared` has pairs of paths, in train and in val."""
    by_name = {split.name: split for split in splits}
    return {
        "splits": [(split, list(_problems_in(split))) for split in splits],
        "shared": _shared_images(by_name["val"], shared) if shared else None,
        "leaks": [(leak, _leaked_pairs(leak, by_name)) for leak in leaks],
        "classes": _class_summaries(splits),
        "binned": _binned,
        "most_rows": _MOST_ROWS,
        "most_classes": _MOST_CLASSES,
        "most_crops": _MOST_CROPS,
    }


class _Thumbnail(NamedTuple):
    picture: Image.Image
    path: str
    fault: str = ""  # What is wrong with the box that the picture highlights.

    @property
    def file_name(self) -> str:
        return self.path.rpartition("/")[2]


class _Case(NamedTuple):
    """One occurrence of a problem."""

    location: str  # A file, perhaps with a line.
    detail: str
    image: str
    box: Sequence[float] = ()  # cx, cy, w, h, as fractions


class _Problem(NamedTuple):
    title: str
    remedy: str
    thumbnails: list[_Thumbnail]
    rows: list[tuple[str, str]]  # The location and the detail of each case.


class _ClassSummary(NamedTuple):
    name: str
    total: int
    counts: list[int]  # Its boxes in each split.
    shares: list[float]  # The same, as fractions of each split's boxes.
    crops: list[_Thumbnail]


class _Example(NamedTuple):
    """A box that the gallery shows."""

    class_id: int
    split: int
    image_id: int
    row: int  # Of the split's `box_rows`.


def _binned(values: np.ndarray) -> dict[str, int]:
    """Count values in the bins 0, 1, 2 to 3, 4 to 7, and so on, from the first bin that has any."""
    counts = np.bincount(np.frexp(np.floor(values))[1])
    labels = ["0", "1", *(f"{2 ** (n - 1)} to {2**n - 1}" for n in range(2, len(counts)))]
    bins = zip(labels, counts.tolist(), counts.cumsum())
    return {label: count for label, count, count_so_far in bins if count_so_far}


def _problems_in(split: SplitReport) -> Iterator[_Problem]:
    for kind, notes in split.notes.items():
        cases = [_Case(note.location, note.detail, note.image, note.box) for note in notes]
        yield _problem(split, capitalised(kind.happened(len(notes))), kind.remedy, cases)
    if boxes := split.filtered_boxes():
        title = f"The box filter always drops {counted(len(boxes), 'box')}"
        cases = [_Case(b.image, f"{b.class_name}, {b.reason}", b.image, b.box) for b in boxes]
        yield _problem(split, title, "Raise model.image_size, or loosen the filter.", cases)


def _shared_images(val: SplitReport, pairs: Sequence[tuple[str, str]]) -> _Problem:
    cases = [
        _Case(val_path, "" if train_path == val_path else f"= {train_path}", val_path)
        for train_path, val_path in pairs
    ]
    return _problem(val, "In both train and val", "Remove each from one split.", cases)


def _problem(split: SplitReport, title: str, remedy: str, cases: Sequence[_Case]) -> _Problem:
    distinct = {(c.image, *c.box): c for c in cases[:_MOST_ROWS] if c.image in split.image_ids}
    pictures, thumbnails = _Pictures(split.index.whole, split.value_range), []
    for case in list(distinct.values())[:_MOST_THUMBNAILS]:
        if picture := pictures.thumbnail(split.image_ids[case.image], case.box):
            thumbnails.append(_Thumbnail(picture, case.image, case.detail if case.box else ""))
    return _Problem(title, remedy, thumbnails, [(case.location, case.detail) for case in cases])


def _leaked_pairs(leak: Leak, splits: Mapping[str, SplitReport]) -> list[dict[str, _Thumbnail]]:
    """Return each pair's two thumbnails by split. They have no boxes, to be easy to compare."""
    sides = splits[leak.first_split], splits[leak.second_split]
    pictures = {side.name: _Pictures(side.index.whole, side.value_range) for side in sides}
    one_for_each_image = {second: (first, second) for first, second in leak.pairs}
    pairs = []
    for paths in list(one_for_each_image.values())[:_MOST_THUMBNAILS]:
        pair = {}
        for side, path in zip(sides, paths):
            if picture := pictures[side.name].decode(side.image_ids[path]):
                picture.thumbnail((_THUMBNAIL_SIDE + 2 * _MARGIN,) * 2)
                pair[side.name] = _Thumbnail(picture, path)
        pairs.append(pair)
    return pairs


def _class_summaries(splits: Sequence[SplitReport]) -> list[_ClassSummary]:
    """Return all classes with the commonest first, or none if there is no box."""
    indexes = with_joined_classes([split.index for split in splits])
    names = indexes[0].names
    counts = np.column_stack(  # (classes, splits)
        [np.bincount(index.box_rows[:, 0].astype(int), minlength=len(names)) for index in indexes]
    )
    if not counts.any():
        return []
    totals, shares = counts.sum(axis=1), counts / counts.sum(axis=0).clip(min=1)
    commonest = np.argsort(-totals, kind="stable")
    shown = commonest[totals[commonest] > 0][:_MOST_CROPS].tolist()
    crops = _crops_by_class(indexes, splits[0].value_range, shown)
    return [
        _ClassSummary(names[n], totals.item(n), counts[n].tolist(), shares[n].tolist(), crops[n])
        for n in commonest.tolist()
    ]


def _crops_by_class(
    indexes: Sequence[Index], value_range: ValueRange, classes: list[int]
) -> defaultdict[int, list[_Thumbnail]]:
    pictures = [_Pictures(index, value_range) for index in indexes]
    examples = list(_random_examples(indexes, classes))
    rows_by_image = defaultdict(list)  # So that an image is decoded once.
    for example in examples:
        rows_by_image[example.split, example.image_id].append(example.row)

    def crop_image(key: tuple[int, int]) -> dict[int, Image.Image]:
        split, image_id = key
        if (whole := pictures[split].decode(image_id)) is None:
            return {}
        return {row: pictures[split].crop(whole, row) for row in rows_by_image[key]}

    keys = list(rows_by_image)
    crops_by_image = dict(zip(keys, list(map_with_progress(crop_image, keys, "Drawing"))))
    crops = defaultdict(list)
    for class_id, split, image_id, row in examples:
        if crop := crops_by_image[split, image_id].get(row):
            crops[class_id].append(_Thumbnail(crop, indexes[split].path(image_id)))
    return crops


def _random_examples(indexes: Sequence[Index], classes: list[int]) -> Iterator[_Example]:
    """Pick a few boxes of each class from all splits. One dataset always shows the same ones."""
    per_class = min(_MOST_CROPS // len(classes), _MOST_CROPS_OF_A_CLASS)
    starts = np.cumsum([0, *(len(index.box_rows) for index in indexes)])
    shuffled = np.random.default_rng(0).permutation(starts[-1])
    class_ids = np.concatenate([index.box_rows[:, 0] for index in indexes])[shuffled].astype(int)
    order = np.argsort(class_ids, kind="stable")
    edges = np.searchsorted(class_ids[order], range(len(indexes[0].names) + 1))
    for class_id in classes:
        for position in shuffled[order[edges[class_id] : edges[class_id + 1]][:per_class]]:
            split = int(np.searchsorted(starts, position, "right")) - 1
            row = int(position - starts[split])
            yield _Example(class_id, split, int(indexes[split].images_of(row)), row)


class _Pictures:
    """Draws the images of an index. An image that cannot be decoded gives no picture."""

    def __init__(self, index: Index, value_range: ValueRange) -> None:
        self._index = index
        size = OutputSize(_DECODED_SIDE, _DECODED_SIDE)
        self._decoder = HostDecoder(index, DecodedForm.for_show(size, value_range))

    def decode(self, image_id: int) -> Image.Image | None:
        try:
            pixels = self._decoder.decoded_bgr(image_id, self._decoder.read(image_id))
        except UndecodableError:
            return None
        height, width, _ = pixels.shape
        return Image.frombytes("RGB", (width, height), pixels.data, "raw", "BGR")

    def thumbnail(self, image_id: int, faulty: Sequence[float] = ()) -> Image.Image | None:
        """Draw the boxes that were kept, and highlight a `faulty` cx, cy, w, h in fractions."""
        if (whole := self.decode(image_id)) is None:
            return None
        scale = _THUMBNAIL_SIDE / max(whole.size)
        size = (max(round(whole.width * scale), 1), max(round(whole.height * scale), 1))
        picture = ImageOps.expand(whole.resize(size), _MARGIN, _BACKGROUND)
        for row in range(*self._index.box_offsets[image_id : image_id + 2]):
            class_id, *box = self._index.box_rows[row].tolist()
            self._draw_shapes(picture, row, size, (_MARGIN, _MARGIN))
            corners = (_corners(box, size) + _MARGIN).tolist()
            if faulty:  # Names would hide the highlight.
                ImageDraw.Draw(picture).rectangle(corners, None, "white")
            else:
                draw_box(picture, corners, self._index.names[int(class_id)], int(class_id))
        if faulty:
            _highlight(picture, _corners(faulty, size) + _MARGIN)
        return picture

    def crop(self, whole: Image.Image, row: int) -> Image.Image:
        """Cut a square around one row of `box_rows` from its decoded image."""
        class_id, *box = self._index.box_rows[row].tolist()
        corners = _corners(box, whole.size).reshape(2, 2)
        side = max(round(_CROP_OVER_BOX * (corners[1] - corners[0]).max()), 24)
        left, top = (corners.mean(axis=0) - side / 2).round().astype(int).tolist()
        square = Image.new("RGB", (side, side), _BACKGROUND)
        square.paste(whole, (-left, -top))
        picture = square.resize((_CROP_SIDE, _CROP_SIDE))
        outline = ((corners - (left, top)) * _CROP_SIDE / side).ravel().tolist()
        ImageDraw.Draw(picture).rectangle(outline, None, colour_of(int(class_id)), 2)
        zoom = _CROP_SIDE / side
        zoomed_size = (whole.width * zoom, whole.height * zoom)
        self._draw_shapes(picture, row, zoomed_size, (-left * zoom, -top * zoom))
        return picture

    def _draw_shapes(
        self, picture: Image.Image, row: int, scale: Sequence[float], shift: Sequence[float]
    ) -> None:
        """Draw an object's outline and keypoints, whose fractions are scaled and then shifted."""

        def in_pixels(points: np.ndarray) -> np.ndarray:
            return np.asarray(points.clip(-1, 2) * scale + shift)

        if geometry := self._index.geometry:
            for polygon in geometry.polygons(row):
                draw_polygon(picture, in_pixels(polygon).tolist(), "white", 1)
            points, visibility = np.hsplit(geometry.keypoints[row], [2])
            draw_keypoints(picture, np.hstack([in_pixels(points), visibility]).tolist())


def _corners(cxcywh: Sequence[float], size: tuple[int, int]) -> np.ndarray:
    """Return a box's corners in pixels. A faulty box may have any numbers, even NaN."""
    box = np.nan_to_num(np.array([cxcywh], np.float64)).clip(-1e6, 1e6)
    box[:, 2:] = np.abs(box[:, 2:])
    return pixel_corners(box, size).ravel()


def _highlight(picture: Image.Image, corners: np.ndarray) -> None:
    """Outline a box in red, within the picture. A box that is too small to see gets a ring."""
    near, far = corners.reshape(2, 2).clip(3, np.subtract(picture.size, 4))
    canvas = ImageDraw.Draw(picture)
    if (far - near).max() < _RING_RADIUS:
        draw, gap = canvas.ellipse, _RING_RADIUS
    else:
        draw, gap = canvas.rectangle, 1
    draw([*(near - gap - 1), *(far + gap + 1)], None, "white", 5)
    draw([*(near - gap), *(far + gap)], None, _RED, 3)
