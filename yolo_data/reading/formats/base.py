"""What a format of labels must provide, and the context that it is given.

A Format recognises its files, makes a Claim to a folder, finds a split as a Source, and reads that.
Most formats need only a few attributes and a parser, on top of FilePerImage or FilePerSplit.
"""

from __future__ import annotations

import os
import re
from collections import Counter
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from enum import Enum, IntEnum, auto
from functools import partial
from itertools import islice
from typing import Any, Callable, Iterator, NamedTuple, Sequence

from yolo_data.config import DatasetSettings
from yolo_data.config.keys import AUTO
from yolo_data.errors import DataError
from yolo_data.reading.discovery.image_lists import images_at
from yolo_data.reading.discovery.manifest import Manifest
from yolo_data.reading.discovery.view import DatasetView, Survey, memoized, survey_of
from yolo_data.reading.discovery.written_paths import normalised
from yolo_data.reading.labels.shapes import ImageShapes
from yolo_data.reading.scan import Listing, listing_of_images
from yolo_data.storage.files import Storage
from yolo_data.storage.paths import resolved
from yolo_data.storage.textfiles import decoded_text, parse_json
from yolo_data.support.fingerprint import evenly_spaced
from yolo_data.support.wording import listed

NUMBER = r"[-+]?[\d.]+(?:[eE][-+]?\d+)?"  # For the patterns of rows.
_HEAD_BYTES, _ROW_BYTES = 65_536, 400
_PROBES, _VOTES = 50, 5
_MOST_DOCUMENTS = 100  # A folder with more files of one suffix has one for each image.
_MOST_PATHS = 20  # In a message. A manifest may name every image.


class Layout(Enum):
    FILE_PER_IMAGE = auto()
    FILE_PER_SPLIT = auto()  # Such a file names its images.
    CONTAINERS = auto()  # The files hold both images and labels.


class Rank(IntEnum):
    """The strength of a claim to a folder. The highest wins."""

    ABSENT = auto()
    UNREADABLE = auto()  # The files are there, but cannot be used.
    ON_REQUEST = auto()  # They are read only if `dataset.format` names the format.
    CONTAINERS = auto()
    NUMBERED_CONTAINERS = auto()
    BLANK_LABELS = auto()  # They are named as label files are, but show no labels.
    LABELS = auto()
    COMMON_LABELS = auto()  # Of a format that others are often converted to.


class Format:
    """One format of labels. Each is a subclass in its own module, and a row of `table.FORMATS`."""

    name = ""  # Its value of `dataset.format`. It is empty if the format cannot be read.
    title = ""  # What messages call its files.
    layout: Layout | None = None
    suffixes: tuple[str, ...] = ()  # Of its files, in lower case.
    pattern = ""  # A regular expression for `head_for_patterns`. Without one, the suffix tells.
    usual_name = ""  # An empty file of this name is a failed export, and not an absence of labels.
    rank = Rank.LABELS  # Of its claim to a folder that has its files.
    takes_box_format = False  # Whether `dataset.box_format` applies.
    prevents_unwrapping = False  # Whether a folder with its files is never just a wrapper.
    member_suffix = ""  # That of an image's labels in a tar shard, if it is read there.

    def __repr__(self) -> str:
        return type(self).__name__

    @property
    def is_readable(self) -> bool:
        return bool(self.name)

    # Recognising it.

    def has_suffix(self, path: str) -> bool:
        return path.lower().endswith(self.suffixes)

    def recognises(self, path: str, head: str) -> bool:
        """Tell whether a file with one of `suffixes` has this format."""
        if self.pattern and not head.strip():
            return os.path.basename(path) == self.usual_name
        return re.search(self.pattern, head, re.S) is not None

    def takes_by_name(self, path: str) -> bool:
        """Tell whether to try a file that is named as the dataset, if no format recognises it."""
        return False

    def has_index(self, view: DatasetView, folder: str) -> bool:
        """Tell whether a folder lists its own files in this format. It is then not surveyed."""
        return False

    def claim(self, context: ReadContext, survey: Survey) -> Claim:
        """Say which files of a folder have this format, or else why none counts."""
        raise NotImplementedError

    def satisfies(self, requested: str) -> bool:
        """Tell whether reading this format obeys a value of `dataset.format`."""
        return requested in (AUTO, self.name)

    # Finding a split.

    def in_folder(self, context: ReadContext, folder: str, split: str) -> Source:
        raise NotImplementedError

    def for_task(self, context: ReadContext, source: Source) -> Source:
        """Swap the files that `in_folder` found for those of `dataset.task`, if they differ."""
        return source

    def in_file(self, context: ReadContext, path: str) -> Source:
        """Take a file that the user has named for a dataset without splits."""
        raise NotImplementedError

    def in_manifest(self, context: ReadContext, manifest: Manifest, split: str) -> Source | None:
        """Return None unless what a manifest names for the split has this format."""
        return None

    def with_annotation(self, context: ReadContext, source: Source, named_path: str) -> Source:
        """Obey `dataset.test.annotation`, which for most formats only the evaluator reads."""
        name = normalised(context.settings.test.annotation)
        path = resolved(os.path.join(source.root, "annotations"), name)
        if not context.view.is_file(path):
            raise DataError(f"dataset.test.annotation is {name!r}, but there is no {path}.")
        return source

    # Reading it.

    def scan_inputs(self, context: ReadContext, source: Source) -> ScanInputs:
        raise NotImplementedError

    def parse_member(self, context: ReadContext, file: LabelFile) -> ImageShapes | None:
        """Parse one image's labels in a tar shard. Return None if they have another format."""
        raise NotImplementedError

    # For subclasses.

    def paired_files(self, context: ReadContext, survey: Survey) -> list[str]:
        """Return the first folder's files that have the names of images, and this format."""
        for group in survey.groups_with(self.suffixes):
            if group.paired and format_of_most(context, group.paired) is self:
                return group.paired
        return []

    def unpaired_files(self, context: ReadContext, survey: Survey) -> list[str]:
        """Return the files that have this format, and not the name of an image."""
        files = []
        for group in survey.groups_with(self.suffixes):
            if len(group.unpaired) <= _MOST_DOCUMENTS:
                files += [path for path in group.unpaired if format_of(context, path) is self]
        return files

    def claim_to(self, files: Sequence[str], condition: str = "") -> Claim:
        """Claim some files. If there are none, the reason is that no file meets `condition`."""
        if files:
            return Claim(self, self.rank, files)
        condition = condition or f"holds {self.title}"
        return Claim(self, Rank.ABSENT, reason=f"No {' or '.join(self.suffixes)} file {condition}.")


class Unreadable(Format):
    """A format that is recognised only so that an error or a note can name it."""

    def __init__(self, title: str, *suffixes: str, pattern: str = "") -> None:
        self.title, self.suffixes, self.pattern = title, suffixes, pattern

    def claim(self, context: ReadContext, survey: Survey) -> Claim:
        files = self.paired_files(context, survey)
        # A project has too many other files with these suffixes to open them all.
        if not files and {".txt", ".json"}.isdisjoint(self.suffixes):
            files = self.unpaired_files(context, survey)
        if files:
            return Claim(self, Rank.UNREADABLE, files, why_unreadable(self.title, files))
        return self.claim_to([])

    def in_file(self, context: ReadContext, path: str) -> Source:
        raise DataError(why_unreadable(self.title, [path]))


def why_unreadable(title: str, files: Sequence[str]) -> str:
    return (
        f"{listed(files)} {'hold' if len(files) > 1 else 'holds'} {title}, which cannot be "
        "read. Convert the labels to YOLO, COCO or another supported format."
    )


class Claim(NamedTuple):
    """A format's answer to the question whether a folder has it."""

    format: Format
    rank: Rank
    files: Sequence[str] = ()  # Of a format with a file for each image, those of one folder.
    reason: str = ""  # Why the format is not read, in whole sentences, up to the rank ON_REQUEST.


@dataclass(frozen=True, eq=False)
class ReadContext:
    """All that one open of a dataset depends on. It is passed to whatever finds or reads files."""

    view: DatasetView
    settings: DatasetSettings
    task: str  # Which shapes to read beside the boxes. It is empty for boxes alone.
    formats: Sequence[Format]  # The rows of the table.
    memo: dict[Any, Any] = field(default_factory=dict)  # For `memoized` functions of the context.

    @property
    def storage(self) -> Storage:
        return self.view.storage

    def suffixes_of(self, layout: Layout | None = None) -> tuple[str, ...]:
        """Return the suffixes of the formats with one layout, or else of all formats."""
        formats = (format for format in self.formats if layout in (None, format.layout))
        return tuple(suffix for format in formats for suffix in format.suffixes)

    def survey(self, folder: str) -> Survey:
        return survey_of(self.view, folder, self.suffixes_of())

    @contextmanager
    def without_shapes(self) -> Iterator[ReadContext]:
        """Give a context for listing other splits. What has been parsed with shapes serves too."""
        context = replace(self, task="", memo=dict(self.memo))
        try:
            yield context
        finally:
            context.memo.clear()  # Its results refer back to it, which would keep them in memory.


@dataclass(frozen=True)
class Source:
    """One split of one dataset. Its `repr` names its label cache."""

    format: Format
    paths: tuple[str, ...]  # The folders, lists, annotation files or containers of its images.
    root: str  # The dataset's folder, which nothing may be written into.
    is_whole: bool  # Whether the dataset has no splits, so that this serves every one.
    class_files: tuple[str, ...] = ()  # The files, of any split, that its classes come from.
    subset: str = ""  # The split to take from files that describe several.
    manifest: str = ""  # The one that named `paths`, if any.
    is_whole_series: bool = False  # Whether `paths` are all that a folder has, so gaps are faults.
    labelled_by: tuple[Source, ...] = ()  # For a list of images, the splits with their labels.
    facts: Any = None  # Other plain values whose change must outdate even a trusted cache.

    @property
    def origin(self) -> str:
        """What is read, for messages."""
        layout = self.format.layout
        paths = listed(self.paths, 1 if layout is Layout.CONTAINERS else _MOST_PATHS)
        if self.is_whole:
            return f"{paths} (no splits, so used whole)"
        is_subset = self.subset and layout is Layout.FILE_PER_SPLIT
        return f"{paths} ({self.subset})" if is_subset else paths


class ScanInputs(NamedTuple):
    """What can be known without parsing labels: enough to tell whether a cache still holds."""

    files: Sequence[str]  # Those that labels and names come from.
    facts: Any  # All else that the listing depends on, as plain values.
    listing: Callable[[], Listing]


@memoized
def inputs_of(context: ReadContext, source: Source) -> ScanInputs:
    if not source.labelled_by:
        return source.format.scan_inputs(context, source)
    images, repeats = images_at(context.view, source.paths, source.root)
    inputs = [inputs_of(context, split) for split in source.labelled_by]

    def listing() -> Listing:
        listings = [listing_of(context, split) for split in source.labelled_by]
        return listing_of_images(images, listings, repeats)

    files = [file for split in inputs for file in split.files]
    return ScanInputs(files, ([split.facts for split in inputs], "\n".join(images)), listing)


@memoized
def listing_of(context: ReadContext, source: Source) -> Listing:
    return inputs_of(context, source).listing()


class LabelFile:
    """The bytes of one image's labels, from a file or from a member of a shard."""

    def __init__(self, path: str, content: bytes) -> None:
        self.path = path
        self.content = content
        self._json: Any = None

    def text(self) -> str:
        return decoded_text(self.content, self.path)

    def json(self) -> Any:
        if self._json is None:  # Several formats may ask.
            self._json = parse_json(self.text(), self.path)
        return self._json


def head_for_patterns(path: str, read_head: Callable[[int], str]) -> str:
    """Return the first row of a `.txt` file, or the first 64 KB of any other."""
    if path.lower().endswith(".txt"):
        rows = read_head(_ROW_BYTES).strip().splitlines()
        return rows[0].strip() if rows else ""
    # Without its zeros, UTF-16 shows its format too, and reading it then says what is wrong.
    return read_head(_HEAD_BYTES).replace("\0", "")


@memoized
def format_of(context: ReadContext, path: str) -> Format | None:
    """Return the first row of the table that recognises a file. Most files have no labels."""
    suffix = os.path.splitext(path)[1].lower()
    candidates = [format for format in context.formats if suffix in format.suffixes]
    head = ""
    if any(format.pattern for format in candidates):
        head = head_for_patterns(path, partial(context.storage.head_of, path))
    return next((format for format in candidates if format.recognises(path, head)), None)


def format_of_most(context: ReadContext, paths: Sequence[str]) -> Format | None:
    """Ask a few of a folder's files, since some are empty and some are damaged."""
    answers = (format_of(context, path) for path in evenly_spaced(paths, _PROBES))
    votes = Counter(islice(filter(None, answers), _VOTES))
    return votes.most_common(1)[0][0] if votes else None
