"""Finding this process's rank, and checking that all ranks divide an epoch alike."""

from __future__ import annotations

import json
import os
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch.distributed as dist

from yolo_data.errors import DataError
from yolo_data.support.arguments import whole_number
from yolo_data.support.fingerprint import digest

# The process group that a fork has copied. Its store is unusable, since the parent has the socket.
_inherited_group: Any = None


@dataclass(frozen=True)
class Ranks:
    """A loader's rank and world size, and what is needed to find them again in a new group."""

    rank: int
    world_size: int
    arguments: tuple[int | None, int | None, bool]  # Those of `find`.
    group: tuple[int, int] | None  # The rank and size in the process group, if there was one.
    awaits_group: bool = False  # A launcher has started several processes, but named no rank.

    @classmethod
    def find(cls, rank: int | None, world_size: int | None, is_training: bool) -> Ranks:
        """Take what is not given from the process group, or else from the environment."""
        arguments, group = (rank, world_size, is_training), _rank_and_size_in_group()
        if not is_training and (rank is None or world_size is None):
            return cls(0, 1, arguments, group)  # So that validating on one rank sees everything.
        found_rank, found_size = group or (_variable("RANK", None), _variable("WORLD_SIZE", 1))
        size = whole_number("world_size", found_size if world_size is None else world_size, 1)
        if rank is None:
            rank = found_rank if size > 1 else 0
        if rank is None and world_size is None and "LOCAL_RANK" in os.environ:
            return cls(0, 1, arguments, group, awaits_group=True)  # Lightning's `ddp` does this.
        if rank is None:
            raise DataError(f"world_size is {size}, but no rank is set. Pass rank, or set RANK.")
        rank = whole_number("rank", rank, 0)
        if rank >= size:
            raise DataError(f"rank must be below world_size, which is {size}, not {rank}.")
        return cls(rank, size, arguments, group)

    def in_new_group(self) -> Ranks | None:
        """Return new ranks if the process has joined a group since. Leaving one changes nothing."""
        if _rank_and_size_in_group() in (None, self.group):
            return None
        return Ranks.find(*self.arguments)

    def check_known(self) -> None:
        if self.awaits_group:
            raise DataError(
                "WORLD_SIZE names several processes, but no rank is set. Join the process group "
                "before you train, or pass rank and world_size."
            )


def has_process_group() -> bool:
    return dist.is_available() and dist.is_initialized()


def _rank_and_size_in_group() -> tuple[int, int] | None:
    return (dist.get_rank(), dist.get_world_size()) if has_process_group() else None


def _variable(name: str, default: int | None) -> Any:
    """Return an environment variable as a number. Other text is left for `whole_number`."""
    text = os.environ.get(name)
    if not text:
        return default
    return int(text) if text.isdecimal() else text


class Order(NamedTuple):
    """All that decides which samples each rank takes."""

    source: str  # Only loaders of the same source are compared.
    length: int  # In samples.
    fingerprint: str
    batch_size: int
    seed: int | None  # None if nothing is shuffled.


def check_that_ranks_agree(order: Order, world_size: int) -> None:
    """Compare with the first rank that got here. No rank waits, so any may skip the check."""
    first = _facts_of_first_rank((order.source, order.seed is None), order[1:], world_size)
    if first is None:
        return
    other_rank, facts = first
    if problem := _difference(dist.get_rank(), order, other_rank, Order(order.source, *facts)):
        raise DataError(
            f"{problem} As it is, the ranks would repeat some samples and skip others. If each "
            "rank is meant to go through a whole dataset by itself, pass world_size=1."
        )


def check_that_epochs_agree(order: Order, chosen: int, epoch: int, world_size: int) -> None:
    """Compare the `epoch` that each rank trains in, after all were set to the epoch `chosen`."""
    first = _facts_of_first_rank((order.source, "from epoch", chosen), epoch, world_size)
    if first is None:
        return
    other_rank, other_epoch = first
    if epoch != other_epoch:
        raise DataError(
            f"The loader of {order.source} is in epoch {epoch} on rank {dist.get_rank()}, and in "
            f"epoch {other_epoch} on rank {other_rank}, so the ranks repeat some samples and skip "
            "others. One rank has broken off a pass by itself, which counts as an epoch. Call "
            "loader.set_epoch(epoch) on every rank before each pass."
        )


def _facts_of_first_rank(subject: tuple[Any, ...], facts: Any, world_size: int) -> Any:
    """Offer this rank's facts on a subject. Return the first rank that did so, and its facts.

    The facts must be fit for JSON. Without the store of a process group, the result is None.
    """
    if _default_group() in (None, _inherited_group) or world_size != dist.get_world_size():
        return None
    if dist.get_backend() == "mpi":  # It has no store.
        return None
    rank = dist.get_rank()
    key = f"yolo_data/order/{digest(*subject)[:16]}"
    try:
        store = dist.distributed_c10d._get_default_store()
        # A dataset may change between two loaders, so each rank's nth meets the others' nth.
        turn = store.add(f"{key}/turns/{rank}", 1)
        # Not compare_set: in torch 2.0 it allocates without the GIL, which corrupts memory.
        if store.add(f"{key}/{turn}/arrivals", 1) == 1:
            store.set(f"{key}/{turn}/facts", json.dumps([rank, facts]))
        return json.loads(store.get(f"{key}/{turn}/facts"))
    except RuntimeError:  # The process that holds the store has ended.
        return None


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


def _note_fork() -> None:
    global _inherited_group
    _inherited_group = _default_group()


os.register_at_fork(after_in_child=_note_fork)
