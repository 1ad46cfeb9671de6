"""Fitting VD-GR's graphs to a round that has lost regions or utterances.

Image node `i` is row `i + 1`, since row 0 is the whole image. History node 0 is the caption, and
node `i` ends with the answer of round `i`. After its last node, a graph may have a hub, which is
joined to all the others.
"""

from __future__ import annotations

import numpy as np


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
    """It has the shape (1,), as the collate's count of the edges past `max_edges` has."""
    return np.array([np.count_nonzero(~is_kept)], np.int64)
