"""VD-GR's graphs of questions, histories and images, and fitting them to a truncated round.

Image node `i` is row `i + 1`, since row 0 is the whole image. History node 0 is the caption, and
node `i` ends with the answer of round `i`. After its last node, a graph may have a hub, which is
joined to all the others.
"""

from __future__ import annotations

import sys
from pathlib import Path
from typing import Any, Sequence

import numpy as np

from yolo_data.errors import DataError
from yolo_data.multimodal.stores.pickles import only_pickle
from yolo_data.storage.files import Storage
from yolo_data.storage.paths import StrPath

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


def cut_image_graph(
    edges: np.ndarray, attributes: np.ndarray, stored_rows: int, kept_rows: int
) -> dict[str, np.ndarray]:
    """Keep the (E, 2) edges between the regions that stay, and move the hub to follow those."""
    is_kept = np.ones(len(edges), bool)
    if kept_rows < stored_rows:
        old_hub, new_hub = stored_rows - 1, kept_rows - 1
        is_hub = (edges == old_hub) & _is_joined_to_all_before(edges, old_hub)
        is_kept = ((edges < new_hub) | is_hub).all(axis=1)
        edges = np.where(is_hub, new_hub, edges)
    return {
        "image_edges": edges[is_kept],
        "image_edge_attributes": attributes[is_kept],
        "image_edges_dropped": _count_of_dropped(is_kept),
        "image_edge_attributes_dropped": _count_of_dropped(is_kept),
    }


def cut_history_graph(edges: np.ndarray, utterances_cut: int) -> dict[str, np.ndarray]:
    """Keep the (E, 2) edges between the rounds whose answers stay, and number those from 0."""
    nodes_cut = (utterances_cut + 1) // 2
    is_kept = edges.min(axis=1) >= nodes_cut
    return {
        "history_edges": edges[is_kept] - nodes_cut,
        "history_edges_dropped": _count_of_dropped(is_kept),
    }


def _is_joined_to_all_before(edges: np.ndarray, node: int) -> bool:
    return bool(np.isin(np.arange(node), edges[(edges == node).any(axis=1)]).all())


def _count_of_dropped(is_kept: np.ndarray) -> np.ndarray:
    """Count in an array of shape (1,), as the collate's count of the edges past `max_edges` is."""
    return np.array([np.count_nonzero(~is_kept)], np.int64)
