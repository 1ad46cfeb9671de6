"""Stopping a rank that would divide an epoch otherwise than another rank does."""

from __future__ import annotations

import hashlib
import json
import os
from typing import Any, NamedTuple

import torch.distributed as dist

from yolo_data.errors import DataError
from yolo_data.order.ranks import has_process_group

_inherited_group: Any = None  # After a fork, its store's socket is still the parent's.


class Order(NamedTuple):
    """All that decides which samples each rank takes."""

    source: str  # Only loaders of the same source are compared.
    length: int  # In samples.
    fingerprint: str
    batch_size: int
    seed: int | None  # None if nothing is shuffled.


def check_that_ranks_agree(order: Order, world_size: int) -> None:
    """Compare with the first rank that got here. No rank waits for another, so any may skip it."""
    if not _has_usable_store() or world_size != dist.get_world_size():
        return
    rank, name = dist.get_rank(), ascii((order.source, order.seed is None))
    key = f"yolo_data/order/{hashlib.sha256(name.encode()).hexdigest()[:16]}"
    try:
        store = dist.distributed_c10d._get_default_store()
        # A dataset may change between two loaders, so each rank's nth meets the others' nth.
        turn = store.add(f"{key}/turns/{rank}", 1)
        first = store.compare_set(f"{key}/{turn}", "", json.dumps([rank, *order[1:]]))
    except RuntimeError:  # The process that holds the store has ended.
        return
    other_rank, *facts = json.loads(first)
    if problem := _difference(rank, order, other_rank, Order(order.source, *facts)):
        raise DataError(
            f"{problem} As it is, the ranks would repeat some samples and skip others. If each "
            "rank is meant to go through a whole dataset by itself, pass world_size=1."
        )


def _difference(rank: int, order: Order, other_rank: int, other: Order) -> str | None:
    if (order.length, order.fingerprint) != (other.length, other.fingerprint):
        detail = ", with other sizes or boxes" if order.length == other.length else ""
        return (
            f"Ranks have read {order.source} differently: rank {rank} has {order.length} samples, "
            f"and rank {other_rank} has {other.length}{detail}. The likely cause is that files "
            "changed or could not be read during a scan, or that hosts hold different copies. "
            "Run yolo-data check on each host."
        )
    for name in ("seed", "batch_size"):
        if getattr(order, name) != getattr(other, name):
            return (
                f"The loader of {order.source} has {name}={getattr(order, name)} on rank {rank}, "
                f"and {name}={getattr(other, name)} on rank {other_rank}. Give all ranks the same."
            )
    return None


def _default_group() -> Any:
    return dist.group.WORLD if has_process_group() else None


def _has_usable_store() -> bool:
    group = _default_group()
    return group not in (None, _inherited_group) and dist.get_backend() != "mpi"  # It has none.


def _note_fork() -> None:
    global _inherited_group
    _inherited_group = _default_group()


os.register_at_fork(after_in_child=_note_fork)
