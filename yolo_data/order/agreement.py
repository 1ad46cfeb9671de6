"""Telling a rank that its index differs from another rank's."""

from __future__ import annotations

import hashlib
import os
from typing import TYPE_CHECKING, Any

import torch.distributed as dist

from yolo_data.errors import warn
from yolo_data.order.ranks import has_process_group
from yolo_data.support.wording import counted

if TYPE_CHECKING:
    from yolo_data.index import Index

_inherited_group: Any = None  # After a fork, its store's socket is still the parent's.


def warn_if_ranks_differ(index: Index, world_size: int) -> None:
    """Compare with the first rank that got here. No rank waits for another, so any may skip it."""
    if world_size == 1 or not _has_usable_store() or world_size != dist.get_world_size():
        return
    rank, count = dist.get_rank(), len(index)
    key = f"yolo_data/index/{hashlib.sha256(ascii(index.origin).encode()).hexdigest()[:16]}"
    try:
        store = dist.distributed_c10d._get_default_store()
        # A dataset may change between two loaders, so each rank's nth meets the others' nth.
        turn = store.add(f"{key}/turns/{rank}", 1)
        first = store.compare_set(f"{key}/{turn}", "", f"{rank} {count} {index.fingerprint}")
    except RuntimeError:  # The process that holds the store has ended.
        return
    other_rank, other_count, fingerprint = first.decode().split()
    if fingerprint != index.fingerprint:
        detail = ", with other sizes or boxes" if int(other_count) == count else ""
        warn(
            f"Ranks have read {index.origin} differently: rank {rank} has "
            f"{counted(count, 'image')}, and rank {other_rank} has {other_count}{detail}. They "
            "may repeat or skip images, or hang after unequal numbers of steps. The likely cause "
            "is that files changed or could not be read during a scan, or that hosts hold "
            "different copies. Run yolo-data check on each host."
        )


def _default_group() -> Any:
    return dist.group.WORLD if has_process_group() else None


def _has_usable_store() -> bool:
    group = _default_group()
    return group not in (None, _inherited_group) and dist.get_backend() != "mpi"  # It has none.


def _note_fork() -> None:
    global _inherited_group
    _inherited_group = _default_group()


os.register_at_fork(after_in_child=_note_fork)
