"""Splitting the joined nodes of a batch of graphs. Nodes numbered -1 are padding."""

from __future__ import annotations

import torch

from yolo_data.errors import DataError
from yolo_data.multimodal import arguments
from yolo_data.support.arguments import whole_number


def to_data_list(feats: torch.Tensor, batch_idx: torch.Tensor) -> list[torch.Tensor]:
    """Copy the (N, D) rows of each graph, by their (N,) graph numbers. Gradients flow."""
    _check_shapes(feats, batch_idx)
    order, edges = _grouped(batch_idx, _graph_count(batch_idx))
    _, *groups, _ = order.tensor_split(edges.tolist())  # Padding sorts first.
    return [feats.index_select(0, rows) for rows in groups]


def to_dense_batch(
    feats: torch.Tensor,
    batch_idx: torch.Tensor,
    *,
    batch_size: int,
    max_nodes: int,
    overflow: str = "error",
) -> tuple[torch.Tensor, torch.Tensor]:
    """Return `to_data_list` as (batch_size, max_nodes, D), and the mask of its real rows.

    With `overflow="truncate"` no value is read on the host, so a graph can capture the call.
    """
    _check_shapes(feats, batch_idx)
    batch_size = whole_number("batch_size", batch_size, 1)
    max_nodes = whole_number("max_nodes", max_nodes, 1)
    order, edges = _grouped(batch_idx, batch_size)
    if not arguments.should_truncate(overflow):
        if (count := _graph_count(batch_idx)) > batch_size:
            raise arguments.overflow_error("batch_idx", count, "graphs", "batch_size", batch_size)
        arguments.check_fit(edges.diff().cpu().numpy(), "nodes", "max_nodes", max_nodes)
    places = edges[:-1, None] + torch.arange(max_nodes, device=edges.device)
    valid = places < edges[1:, None]
    # Padding reads a spare row of zeros, so that no value or gradient can leak through it.
    sources = torch.cat([order, order.new_full((1,), len(feats))])
    rows = sources.index_select(0, torch.where(valid, places, len(feats)).flatten())
    with_spare = torch.cat([feats, feats.new_zeros(1, feats.shape[1])])
    dense = with_spare.index_select(0, rows)
    return dense.view(batch_size, max_nodes, feats.shape[1]), valid


def _grouped(batch_idx: torch.Tensor, count: int) -> tuple[torch.Tensor, torch.Tensor]:
    """Return the rows in order of graph, and the (count + 1,) places where graphs begin."""
    numbers, order = torch.sort(batch_idx, stable=True)
    graphs = torch.arange(count + 1, dtype=numbers.dtype, device=numbers.device)
    return order, torch.searchsorted(numbers, graphs)


def _graph_count(batch_idx: torch.Tensor) -> int:
    lowest, highest = map(int, torch.aminmax(batch_idx)) if len(batch_idx) else (-1, -1)
    if lowest < -1:
        raise DataError(f"batch_idx holds {lowest}. Graphs count from 0, and padding is -1.")
    return highest + 1


def _check_shapes(feats: torch.Tensor, batch_idx: torch.Tensor) -> None:
    if feats.ndim != 2 or batch_idx.shape != feats.shape[:1] or batch_idx.is_floating_point():
        raise DataError(
            f"Expected (N, D) feats and N whole numbers in batch_idx, not {tuple(feats.shape)} "
            f"and {tuple(batch_idx.shape)} of {batch_idx.dtype}."
        )
