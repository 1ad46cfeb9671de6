"""The one interface that every dataset format is read through."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any, Callable, Protocol, Sequence

from yolo_data.reading.scan import Listing
from yolo_data.support.remembering import remembered
from yolo_data.support.wording import listed

_MOST_PLACES = 20  # A manifest may name every image.


@dataclass(frozen=True)
class ScanInputs:
    """What can be known without parsing labels: enough to tell whether a cache still holds."""

    files: Sequence[str]  # Those that labels and names come from.
    facts: Any  # All else that a listing depends on, as plain values.
    listing: Callable[[str], Listing]  # Takes the task, which is empty for boxes alone.


class Source(Protocol):
    """One split of one dataset. It is a frozen record, whose `repr` names its label cache."""

    @property
    def root(self) -> str:
        """The dataset's own folder, which nothing may be written into."""

    @property
    def places(self) -> tuple[str, ...]:
        """The folders, lists or annotation files that name its images."""

    @property
    def format(self) -> str:
        """The value of `dataset.format` that it satisfies."""

    @property
    def origin(self) -> str:
        """What is read, for messages."""

    @property
    def is_whole(self) -> bool:
        """Whether the dataset has no splits, so that this serves every one."""

    def scan_inputs(self) -> ScanInputs: ...


@remembered
def inputs_of(source: Source) -> ScanInputs:
    return source.scan_inputs()


@remembered
def listing_of(source: Source, task: str) -> Listing:
    return inputs_of(source).listing(task)


def described(places: Sequence[str], is_whole: bool, most: int = _MOST_PLACES) -> str:
    return listed(places, most) + (" (no splits, so used whole)" if is_whole else "")
