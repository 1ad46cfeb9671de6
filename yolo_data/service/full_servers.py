"""Warning that a server is at one of its limits, since the run goes on and is only slower."""

from __future__ import annotations

from yolo_data.errors import warn

FULL = "it is full"  # A server of any release begins such a reason with these words.


class FullServerWarnings:
    """Warns once for each limit. Any thread may use it."""

    def __init__(self) -> None:
        self._first_by_limit: dict[str, object] = {}

    def warn_once(self, server: str, reason: str) -> None:
        # A reason ends with the limit's name, in brackets. The numbers before that vary.
        limit, turn = reason.rpartition("(")[2], object()
        if self._first_by_limit.setdefault(limit, turn) is turn:
            warn(
                f"{server} turned a client away because {reason}. Clients that take turns are many "
                "times slower. Raise that limit, or add servers and give each rank its own."
            )
