"""An annotation file's boxes as evaluation needs them: uncleaned, with crowds and areas."""

from __future__ import annotations

from typing import Any, Iterable, Mapping, NamedTuple, Sequence

import numpy as np

from yolo_data.imaging.headers import Header
from yolo_data.index.geometry import Skeleton, points_in, polygons_in
from yolo_data.index.parts import CocoIds
from yolo_data.reading.formats.coco.annotations import CROWD, IGNORED, is_annotation, key_of
from yolo_data.reading.formats.coco.document import Document
from yolo_data.reading.formats.coco.masks import outline_of
from yolo_data.reading.formats.coco.repeats import repeated_objects
from yolo_data.reading.labels.coordinates import (
    is_stored_size,
    numbers,
    upright_points,
    upright_xywh,
)
from yolo_data.reading.labels.drawn import NO_GEOMETRY
from yolo_data.storage.files import read_text
from yolo_data.storage.textfiles import parse_json
from yolo_data.support import limits

_SHAPE_KEYS = ("segmentation", "keypoints")


class TrueBoxes(NamedTuple):
    images: np.ndarray  # (M,) int64, each box's place in the index
    classes: np.ndarray  # (M,) int64, from 0
    xywh: np.ndarray  # (M, 4) float64, top left corner and size in original pixels
    areas: np.ndarray  # (M,) float64. An annotation file gives the mask's, which COCO sorts by.
    is_crowd: np.ndarray  # (M,) bool
    shapes: np.ndarray  # (M,) objects: None, or a dict of COCO's `segmentation` and `keypoints`


def true_boxes(
    document: Document, ids: CocoIds, turned: Mapping[int, Header], skeleton: Skeleton | None
) -> TrueBoxes:
    """Return the annotations of the images and categories in `ids`, numbered as they are there.

    `turned` has the headers of the images that EXIF turns, by those numbers. Without a
    `skeleton`, no shapes are read.
    """
    annotations = document.annotations
    image_codes, category_codes, sorts, xywh = annotations.columns(document.rows)
    file_names = {key: image["file_name"] for key, image in document.images.items()}
    class_names = {key: category.name for key, category in document.categories.items()}
    images = places_of(annotations.image_codes, ids.image_ids, file_names)[image_codes]
    classes = places_of(annotations.category_codes, ids.category_ids, class_names)[category_codes]
    stated, shapes = _areas_and_shapes(document.path, with_shapes=skeleton is not None)
    if skeleton and skeleton.names:
        categories = list(map(document.categories.get, annotations.category_codes))
        for own, code in zip(shapes, category_codes.tolist()):
            given = np.reshape(NO_GEOMETRY.with_keypoints(own["keypoints"]).keypoints, (-1, 3))
            placed = skeleton.placed(given, getattr(categories[code], "keypoints", ()))
            own["keypoints"] = [] if placed is None else placed.ravel().tolist()
    for row in np.flatnonzero(np.isin(images, list(turned))):
        header, entry = (
            turned[images[row]],
            document.images.get(key_of(ids.image_ids[images[row]]), {}),
        )
        if is_stored_size((entry.get("width"), entry.get("height")), header):
            xywh[row] = upright_xywh(xywh[row], header)
            shapes[row] = shapes[row] and _upright(shapes[row], header)
    has_area = np.nan_to_num(stated) > 0
    areas = np.where(has_area, stated, np.abs(xywh[:, 2] * xywh[:, 3]))
    for row in np.flatnonzero(~has_area):
        shapes[row] = shapes[row] and {**shapes[row], "lacks_area": True}
    is_used = (images >= 0) & (classes >= 0) & ~np.isnan(xywh[:, 0])
    if len(set(file_names.values())) < len(file_names):
        is_used &= ~repeated_objects(annotations.table()[document.rows], images, classes)
    is_crowd = np.isin(sorts, (CROWD, IGNORED))
    return TrueBoxes(
        *(column[is_used] for column in (images, classes, xywh, areas, is_crowd, shapes))
    )


def places_of(keys: Iterable[str], ids: Sequence[Any], name_of_key: dict[str, str]) -> np.ndarray:
    """Find each key in `ids`, or give -1. As in the index, keys of one name share a place."""
    by_key = {key_of(item): place for place, item in enumerate(ids) if item is not None}
    by_name = {name_of_key[key]: place for key, place in by_key.items() if key in name_of_key}
    found = {**{key: by_name.get(name, -1) for key, name in name_of_key.items()}, **by_key}
    return np.array([found.get(key, -1) for key in keys], np.int64)


def _areas_and_shapes(path: str, with_shapes: bool) -> tuple[np.ndarray, np.ndarray]:
    def reduced(item: dict[str, Any]) -> Any:
        if not is_annotation(item):
            return item
        shapes = {key: item.get(key) for key in _SHAPE_KEYS} if with_shapes else None
        return (numbers([item.get("area")]) or [0.0])[0], shapes

    rows = parse_json(read_text(path, limits.JSON_BYTES), path, reduced).get("annotations") or []
    return np.array([row[0] for row in rows], float), np.array([row[1] for row in rows], object)


def _upright(shapes: dict[str, Any], image: Header) -> dict[str, Any]:
    drawn = outline_of(shapes["segmentation"]).with_keypoints(shapes["keypoints"])
    keypoints = np.reshape(drawn.keypoints, (-1, 3))
    keypoints[:, :2] = upright_points(keypoints[:, :2], image)
    points = upright_points(points_in(drawn.outline), image)
    polygons = [polygon.ravel().tolist() for polygon in polygons_in(points)]
    return {"segmentation": polygons, "keypoints": keypoints.ravel().tolist()}
