"""Masking the relations of a question's graph."""

from __future__ import annotations

import copy
from typing import Any

import numpy as np
import torch

from yolo_data.errors import DataError
from yolo_data.multimodal.arguments import probability
from yolo_data.multimodal.seeding import generator
from yolo_data.support.arguments import whole_number


def question_edge_masking(
    question_edge_indices: Any,
    question_edge_attributes: Any,
    mask: Any,
    question_limits: Any,
    mask_prob: float = 0.4,
    max_len: int = 10,
    *,
    rng: np.random.Generator | None = None,
) -> tuple[Any, list[int], list[int], list[int], list[int], list[int]]:
    """Give up to `max_len` edges the last class, choosing among those with no masked token.

    Args:
        question_edge_indices: E pairs of nodes, counted from the question's first token.
        question_edge_attributes: E one-hot rows.
        mask: The `masked_tokens` of `encode_input`.
        question_limits: The question's start and end.

    Returns:
        A masked copy of the attributes, then lists of `max_len`: labels, first nodes, second
        nodes, and those nodes' positions in the sequence. Padding has the label -1 and repeats the
        last edge. If no edge can be chosen, it joins node 0 to the node one past the question.
        That is VD-GR's hub, so a graph without a hub needs one spare row.
    """
    mask_prob, rng = probability("mask_prob", mask_prob), generator(rng)
    max_len = whole_number("max_len", max_len, 1)
    start, end = map(int, _array(question_limits).ravel().tolist())
    pairs, classes = _checked_edges(question_edge_indices, question_edge_attributes)
    tokens = _array(mask).ravel()
    if not 0 <= start <= end <= len(tokens):
        raise DataError(f"question_limits are {start} and {end}, in a mask of {len(tokens)}.")

    is_free = np.ones(end - start + 1, bool)  # The last stands for every node without a token.
    is_free[:-1] = tokens[start:end] < 0
    free_ends = is_free.take(pairs, mode="clip")
    (eligible,) = (free_ends[:, 0] & free_ends[:, 1]).nonzero()
    chosen = eligible[rng.random(len(eligible)) < mask_prob][:max_len]
    chosen = chosen if len(chosen) else eligible[:1]

    labels = classes[chosen].tolist() + [-1] * (max_len - len(chosen))
    firsts, seconds = pairs[chosen].T.tolist() if len(chosen) else ([0], [end - start])
    firsts += firsts[-1:] * (max_len - len(firsts))
    seconds += seconds[-1:] * (max_len - len(seconds))
    positions = [node + start for node in firsts], [node + start for node in seconds]
    return (_masked_copy(question_edge_attributes, chosen), labels, firsts, seconds, *positions)


def _array(values: Any) -> np.ndarray:
    if isinstance(values, torch.Tensor):
        return (values.float() if values.is_floating_point() else values).numpy(force=True)
    if isinstance(values, (list, tuple)) and values and isinstance(values[0], torch.Tensor):
        return _array(torch.stack(tuple(values)))
    return np.asarray(values)


def _checked_edges(indices: Any, attributes: Any) -> tuple[np.ndarray, np.ndarray]:
    """Return (E, 2) int64 nodes and (E,) classes."""
    if not len(indices) and not len(attributes):
        return np.zeros((0, 2), np.int64), np.zeros(0, np.int64)
    if isinstance(attributes, (list, tuple)):
        for edge, row in enumerate(attributes):
            if len(row) != len(attributes[0]):
                raise DataError(f"Edge {edge} has {len(row)} classes, not {len(attributes[0])}.")
    nodes, rows = _array(indices), _array(attributes)
    if rows.ndim != 2 or not rows.shape[1] or nodes.shape != (len(rows), 2):
        raise DataError(f"Expected (E, 2) nodes and (E, A) rows, not {nodes.shape}, {rows.shape}.")
    classes = rows.argmax(axis=1)
    is_wrong = rows != (classes[:, None] == np.arange(rows.shape[1]))
    if np.count_nonzero(is_wrong):
        edge = int(is_wrong.any(axis=1).argmax())
        raise DataError(f"The attributes of edge {edge} are not one-hot: {rows[edge].tolist()}.")
    pairs = nodes.astype(np.int64)
    is_wrong = np.abs(pairs) != nodes
    if np.count_nonzero(is_wrong):
        edge = int(is_wrong.any(axis=1).argmax())
        raise DataError(f"Edge {edge} joins {nodes[edge].tolist()}. Nodes count from 0.")
    return pairs, classes


def _masked_copy(attributes: Any, chosen: np.ndarray) -> Any:
    if isinstance(attributes, (list, tuple)):
        rows = [_copy(row) for row in attributes]
        for edge in chosen.tolist():
            rows[edge] = _last_class(rows[edge])
        return type(attributes)(rows)
    masked = _copy(attributes)
    if len(chosen):
        masked[chosen] = 0
        masked[chosen, -1] = 1
    return masked


def _copy(values: Any) -> Any:
    return values.clone() if isinstance(values, torch.Tensor) else copy.copy(values)


def _last_class(row: Any) -> Any:
    if isinstance(row, (list, tuple)):
        return type(row)(type(value)(number == len(row)) for number, value in enumerate(row, 1))
    row[:-1], row[-1] = 0, 1
    return row
