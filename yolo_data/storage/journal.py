"""A record of all that storage was asked while a dataset was opened, and of its answers.

If storage still gives the same answers, opening the dataset again would give the same index.
"""

from __future__ import annotations

import hashlib
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import Iterator, Sequence

from yolo_data.support.context import holding


@dataclass
class Journal:
    kinds: dict[str, str] = field(default_factory=dict)  # What was found at each path.
    listings: dict[str, tuple[int, str]] = field(default_factory=dict)  # A length and a digest.
    files_read: set[str] = field(default_factory=set)
    stamped: dict[bytes, str] = field(default_factory=dict)  # A digest for each list of paths.
    in_working_folder: set[str] = field(default_factory=set)  # Guesses that depend on it.


_CURRENT: ContextVar[Journal | None] = ContextVar("journal", default=None)
current = _CURRENT.get


@contextmanager
def recording(journal: Journal | None) -> Iterator[None]:
    with holding(_CURRENT, journal):
        yield


def summary_of(files: Sequence[str], folders: Sequence[str]) -> tuple[int, str]:
    names = "\0".join(files) + "/" + "\0".join(folders)
    return len(files) + len(folders), hashlib.sha256(names.encode(errors="replace")).hexdigest()
