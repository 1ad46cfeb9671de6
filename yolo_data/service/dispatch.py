"""Deciding which server makes which batches, with no thread and no lock.

Batches are numbered from the start of epoch 0. Several servers take one block of the epoch each,
since a mosaic's partners come from its own block: half a block needs nearly all its images too.
Batches are handed out in order, so a server can run ahead only as far as the buffer allows.
"""

from __future__ import annotations

import bisect
import math
from dataclasses import dataclass
from typing import NamedTuple

from yolo_data.order.share import EpochShare
from yolo_data.plan.epoch import block_edges

_SAMPLES_PER_CALL = 32  # Enough to hide the cost of a call.
_LEAST_LEAD = 4  # Batches.
_LONGEST_BACKOFF_SECONDS = 600.0


class Claim(NamedTuple):
    """The batches that one call asks a server for."""

    first: int
    size: int  # The batches to fetch now. With none, the server only begins to decode.
    stop: int | None  # Where their range ends, if it does.


@dataclass(eq=False)
class _Range:
    """Consecutive batches that one server makes."""

    first: int  # The first batch that has not arrived.
    stop: int | None
    server: int | None = None


@dataclass
class _ServerHealth:
    is_up: bool = False
    failures: int = 0  # Since it last sent a batch.
    backoff_until: float = -math.inf


class Dispatch:
    def __init__(
        self, share: EpochShare, block_size: int, first: int, servers: int, most_held: int
    ) -> None:
        """`most_held` is how many batches fit in the client's buffer."""
        self._steps, self._next_start = share.steps, first
        # A lone server needs no cuts, and then works ahead across blocks and epochs.
        self._cuts = block_cuts(share, block_size) if servers > 1 else []
        self._per_call = math.ceil(_SAMPLES_PER_CALL / share.batch_size)
        longest_block = max(
            (stop - start for start, stop in zip([0, *self._cuts], self._cuts)), default=0
        )
        useful_lead = max(_LEAST_LEAD, 2 * self._per_call) + (servers - 1) * longest_block
        self.window = max(min(useful_lead, most_held), 1)
        self._ranges: list[_Range] = []  # Those begun and not finished, in order.
        self._healths = [_ServerHealth() for _ in range(servers)]
        self.losses = 0  # How often a server has failed with work in hand.

    def claim(self, server: int, wanted: int, now: float) -> Claim | None:
        """Return a server's next call, given the batch that the caller takes next."""
        self._healths[server].is_up = True
        if self._is_backing_off(server, now):
            self._give_up_range(server)
            return None
        if self._ranges and self._ranges[0].server is None:
            self._give_up_range(server)  # The caller waits for that one, so it comes first.
        held = self._range_of(server)
        chosen = held or self._range_of(None) or self._new_range()
        chosen.server = server
        end = min(chosen.first + self._per_call, wanted + self.window, chosen.stop or math.inf)
        size = max(int(end) - chosen.first, 0)
        if held and not size:  # The server is already working ahead on this range.
            return None
        return Claim(chosen.first, size, chosen.stop)

    def arrived(self, server: int) -> None:
        """Record the next batch of a server's claim."""
        self._healths[server].failures = 0
        held = next(each for each in self._ranges if each.server == server)
        held.first += 1
        if held.first == held.stop:
            self._ranges.remove(held)

    def failed(self, server: int, wasted_seconds: float, now: float) -> None:
        """Free a server's range. Each failure with work in hand doubles its back-off."""
        health = self._healths[server]
        health.is_up = False
        if self._range_of(server):
            self.losses += 1
            health.failures += 1
            backoff = max(wasted_seconds, 0.5) * 2 ** min(health.failures, 10)
            health.backoff_until = now + min(backoff, _LONGEST_BACKOFF_SECONDS)
        self._give_up_range(server)

    def _is_backing_off(self, server: int, now: float) -> bool:
        """A server that has failed gets no work, unless no other is ready."""
        is_ready = [each.is_up and each.backoff_until <= now for each in self._healths]
        return any(is_ready) and not is_ready[server]

    def _range_of(self, server: int | None) -> _Range | None:
        return next((each for each in self._ranges if each.server == server), None)

    def _give_up_range(self, server: int) -> None:
        if held := self._range_of(server):
            held.server = None

    def _new_range(self) -> _Range:
        fresh = _Range(self._next_start, None)
        if self._cuts:
            step = fresh.first % self._steps
            cut = self._cuts[bisect.bisect_right(self._cuts, step)]
            fresh.stop = self._next_start = fresh.first - step + cut
        self._ranges.append(fresh)
        return fresh


def block_cuts(share: EpochShare, block_size: int) -> list[int]:
    """Return the steps that lie nearest to the edges of blocks, and then the number of steps."""
    edges = block_edges(share.image_count, block_size)[1:-1].tolist()
    steps = {round((edge - share.first_sample(0)) / share.batch_size) for edge in edges}
    return [*sorted(step for step in steps if 0 < step < share.steps), share.steps]
