"""VD-GR's graphs of questions, histories and images."""

from __future__ import annotations

import sys
from pathlib import Path
from typing import Any, Sequence

import numpy as np

from yolo_data.errors import DataError
from yolo_data.multimodal.stores.pickles import only_pickle
from yolo_data.storage.files import read_bytes
from yolo_data.storage.textfiles import StrPath

_SPATIAL_RELATIONS = 12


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
        return only_pickle(read_bytes(file, sys.maxsize), str(file), self._trusted)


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
