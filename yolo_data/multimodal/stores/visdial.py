"""The stores of VisDial-BERT and VD-GR: pickles of region features in LMDB, and of graphs."""

from __future__ import annotations

import base64
import sys
from functools import cached_property
from pathlib import Path
from typing import Any, Sequence

import numpy as np

from yolo_data.errors import DataError
from yolo_data.multimodal.stores.database import Database
from yolo_data.multimodal.stores.pickles import only_pickle
from yolo_data.storage.files import Storage
from yolo_data.storage.paths import StrPath

_SPATIAL_RELATIONS = 12


class VisDialFeatures:
    """Maps an image id to the first four arguments of `encode_image_input`.

    Row 0 is added, and stands for the whole image. `trusted=True` lets the pickles run any code.
    """

    def __init__(self, path: StrPath, *, trusted: bool = False) -> None:
        self._database, self._trusted = Database(path), trusted

    def __getitem__(self, image_id: int | str) -> tuple[np.ndarray, int, np.ndarray, np.ndarray]:
        """Return (N, D) features, N, (N, 5) corners and area as fractions, and (N, C) classes."""
        key = image_id.decode() if isinstance(image_id, bytes) else str(image_id)
        features, corners, classes, image_wh = self._decoded(key)
        first, *widths = self._first_widths
        if [features.shape[1], classes.shape[1]] != widths:
            raise DataError(
                f"{self._location(key)} has features and cls_prob of width {features.shape[1]} and "
                f"{classes.shape[1]}. Those of image {first} have {widths[0]} and {widths[1]}."
            )
        boxes = np.empty((len(corners) + 1, 5), np.float32)
        boxes[0] = 0, 0, 1, 1, 1
        boxes[1:, :4] = corners / np.tile(image_wh, 2)
        boxes[1:, 4] = (corners[:, 2:] - corners[:, :2]).prod(axis=1) / image_wh.prod()
        background = np.eye(1, classes.shape[1], dtype=np.float32)
        features = np.concatenate([features.mean(axis=0, keepdims=True), features])
        return features, len(features), boxes, np.concatenate([background, classes])

    @cached_property
    def _first_widths(self) -> tuple[str, int, int]:
        """The widths that all images must have, taken from the same image in every worker."""
        keys = self._unpickled("keys")
        if not isinstance(keys, (list, tuple)) or not keys:
            raise DataError(f"'keys' in {self._database.path} should list the image ids.")
        first = keys[0].decode() if isinstance(keys[0], bytes) else str(keys[0])
        features, _, classes, _ = self._decoded(first)
        return first, features.shape[1], classes.shape[1]

    def _decoded(self, key: str) -> tuple[np.ndarray, np.ndarray, np.ndarray, np.ndarray]:
        record = self._unpickled(key)
        try:
            count = int(record["num_boxes"])
            image_wh = np.array([float(record["image_w"]), float(record["image_h"])])
            if count < 1 or not image_wh.min() > 0:
                raise ValueError(f"it has {count} regions, and the size {image_wh.tolist()}")
            features, corners, classes = (
                _rows(record, name, count) for name in ("features", "boxes", "cls_prob")
            )
            if corners.shape[1] != 4:
                raise ValueError(f"its boxes have width {corners.shape[1]}, not 4")
        except KeyError as error:
            raise DataError(f"{self._location(key)} has no {error}.") from None
        except (TypeError, ValueError) as error:
            raise DataError(f"{self._location(key)} cannot be used: {error}.") from None
        return features, corners, classes, image_wh

    def _unpickled(self, key: str) -> Any:
        return only_pickle(self._database[key], self._location(key), self._trusted)

    def _location(self, key: str) -> str:
        return f"{key!r} in {self._database.path}"


def _rows(record: Any, name: str, count: int) -> np.ndarray:
    content = base64.b64decode(record[name])
    if not content or len(content) % (4 * count):
        raise ValueError(
            f"{len(content)} bytes of {name} are not {count} float32 rows of one width"
        )
    return np.frombuffer(content, "<f4").reshape(count, -1)


class VisDialGraphs:
    """A folder with `parse_vocab.pkl`, and `question_`, `history_` and `img_adj_matrices`.

    `trusted=True` lets the pickles run any code.
    """

    def __init__(self, folder: StrPath, split: str, *, trusted: bool = False) -> None:
        self._folder = Path(folder).expanduser().absolute()
        self._split, self._trusted = split, trusted
        self._class_of = self._read("parse_vocab.pkl")
        if not isinstance(self._class_of, dict):
            raise DataError(f"{self._folder / 'parse_vocab.pkl'} should map relations to classes.")

    def edges(self, dialog: int, round_id: int, image_id: int) -> dict[str, np.ndarray]:
        """Return (E, 2) int64 `*_edges` and (E, A) one-hot `*_edge_attributes`, as stored.

        `dialog` is the dialog's number in its file, from 0. `round_id` counts from 1.
        """
        unknown = len(self._class_of)
        try:
            name = f"question_adj_matrices/{self._split}/{dialog}.pkl"
            edges = self._read(name)[round_id - 1]
            classes = [self._class_of.get(relation, unknown) for _, relation in edges]
            graphs = _graph("question", edges, classes, unknown + 1)
            name = f"history_adj_matrices/{self._split}/{dialog}.pkl"
            graphs["history_edges"] = _pairs(self._read(name)[round_id - 1])
            name = f"img_adj_matrices/{image_id}.pkl"
            edges = self._read(name)
            graphs.update(_graph("image", edges, [kind for _, kind in edges], _SPATIAL_RELATIONS))
        except DataError:
            raise
        except (LookupError, TypeError, ValueError) as error:
            raise DataError(
                f"{self._folder / name} has no valid graph for round {round_id}: {error}."
            ) from None
        return graphs

    def _read(self, name: str) -> Any:
        file = self._folder / name
        return only_pickle(Storage().read_bytes(file, sys.maxsize), str(file), self._trusted)


def _graph(
    kind: str, edges: Sequence[Any], classes: Sequence[int], width: int
) -> dict[str, np.ndarray]:
    one_hot = np.array(classes, np.int64)[:, None] == np.arange(width)
    if not one_hot.any(axis=1).all():
        raise ValueError(f"an edge's class is outside 0 to {width - 1}")
    return {
        f"{kind}_edges": _pairs([pair for pair, _ in edges]),
        f"{kind}_edge_attributes": one_hot.astype(np.float32),
    }


def _pairs(pairs: Sequence[Any]) -> np.ndarray:
    return np.array(pairs, np.int64).reshape(len(pairs), 2)
