"""The one interface that every dataset format is read through."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Any, Callable, Protocol, Sequence

from yolo_data.imaging.headers import Header
from yolo_data.index.geometry import Skeleton
from yolo_data.index.notes import Kind, Note
from yolo_data.index.parts import CocoIds
from yolo_data.reading.labels.boxes import ImageLabels
from yolo_data.support.remembering import remembered
from yolo_data.support.wording import listed

_MOST_PLACES = 20  # A manifest may name every image.


@dataclass(frozen=True)
class Listing:
    images: list[str]  # Sorted absolute paths, each once.
    labels_of: Callable[[int, Header], ImageLabels]  # Takes a place in `images`.
    names: tuple[str, ...] | None
    label_places: tuple[str, ...]  # Where labels were looked for.
    notes: list[Note] = field(default_factory=list)
    class_count: int = 0  # Where it is stated without any names.
    coco_ids: CocoIds | None = None
    label_files: Sequence[str] = ()  # Those that its boxes come from.
    manifests: Sequence[str] = ()  # The other files that it follows, such as lists and names.
    count_classes: Callable[[], int] | None = None  # Where only the labels can tell.
    read_containers: Callable[[], Any] | None = None  # Gives the Index, if `images` lie in these.
    skeleton: Skeleton | None = None
    stated_channels: int = 0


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


def unlabelled(image: str) -> ImageLabels:
    labels = ImageLabels(image)
    labels.note(Kind.NO_LABEL_FILE)
    return labels
