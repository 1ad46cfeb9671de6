"""The files and folders of a dataset, as one open sees them."""

from __future__ import annotations

import functools
import os
from collections import defaultdict, deque
from typing import Any, Callable, Iterator, NamedTuple, TypeVar, cast

from yolo_data.errors import DataError, StorageError
from yolo_data.reading.discovery.names import (
    RARE_IMAGE_SUFFIXES,
    USUAL_IMAGE_SUFFIXES,
    is_image_name,
    plain_name,
)
from yolo_data.storage import drive
from yolo_data.storage.files import Storage
from yolo_data.storage.paths import follow_links

Function = TypeVar("Function", bound=Callable[..., Any])
_MAX_DEPTH, _MAX_FOLDERS = 4, 300  # Every known layout shows its format well within these.


def memoized(function: Function) -> Function:
    """Keep a function's results in the `memo` of its first argument, such as a DatasetView.

    Callers share a result, so none may change it.
    """

    @functools.wraps(function)
    def look_up(owner: Any, *arguments: Any) -> Any:
        key = (function, arguments)
        if key not in owner.memo:
            owner.memo[key] = function(owner, *arguments)
        return owner.memo[key]

    return cast(Function, look_up)


class FolderListing(NamedTuple):
    """The names in a folder, without hidden files and what archivers leave behind."""

    files: list[str]
    folders: list[str]


class DatasetView:
    """Asks storage about each path once, and keeps what is worked out from the answers.

    Its `storage` carries the retries and the journal. An answer is journalled only the first time,
    so a new journal needs a new view.
    """

    def __init__(self, storage: Storage) -> None:
        self.storage = storage
        self.memo: dict[Any, Any] = {}

    def exists(self, path: str) -> bool:
        return self._kind_of(path) != drive.MISSING

    def is_file(self, path: str) -> bool:
        """A named pipe or a device counts too, so that reading it fails and tells the user."""
        return self._kind_of(path) in (drive.FILE, drive.OTHER)

    def is_folder(self, path: str) -> bool:
        return self._kind_of(path) in (drive.FOLDER, drive.LOCKED_FOLDER)

    @memoized
    def can_list(self, folder: str) -> bool:
        return self.storage.can_list(folder)

    @memoized
    def listing(self, folder: str) -> FolderListing:
        """List a folder. One that does not exist is empty."""
        try:
            return FolderListing(*self.storage.listing(folder))
        except OSError as error:
            raise DataError(f"Cannot read the folder {folder}: {error.strerror}.") from None

    def names_in(self, folder: str) -> list[str]:
        listing = self.listing(folder)
        return listing.files + listing.folders

    def walk(
        self, folder: str, unreadable: list[str] | None = None, _ancestors: tuple[str, ...] = ()
    ) -> Iterator[tuple[str, list[str]]]:
        """Yield each folder and its files' names, through symbolic links but not round a loop.

        A folder that cannot be listed is an error, unless there is a list to add it to.
        """
        real_folder = follow_links(folder)
        if real_folder in _ancestors:
            return
        try:
            listing = self.listing(folder)
        except DataError as error:
            if unreadable is None or isinstance(error, StorageError):
                raise
            unreadable.append(folder)
            return
        yield folder, listing.files
        for name in sorted(listing.folders):
            yield from self.walk(os.path.join(folder, name), unreadable, (*_ancestors, real_folder))

    def files_under(self, top: str, unreadable: list[str] | None = None) -> Iterator[str]:
        for folder, names in self.walk(top, unreadable):
            prefix = os.path.join(folder, "")
            yield from (prefix + name for name in names)

    def images_under(self, top: str) -> Iterator[str]:
        """Pass over an original, such as a HEIC, beside the JPEG that it was converted to."""
        for folder, names in self.walk(top):
            prefix = os.path.join(folder, "")
            usual = [name for name in names if name.lower().endswith(USUAL_IMAGE_SUFFIXES)]
            yield from (prefix + name for name in usual)
            if rare := [name for name in names if name.lower().endswith(RARE_IMAGE_SUFFIXES)]:
                stems = {name.rpartition(".")[0] for name in usual}
                yield from (prefix + name for name in rare if name.rpartition(".")[0] not in stems)

    @memoized
    def _kind_of(self, path: str) -> str:
        return self.storage.kind_of(path)


class FileGroup(NamedTuple):
    """The files of one folder that have one suffix. Both lists hold sorted paths."""

    suffix: str  # In lower case.
    paired: list[str]  # Those with the name of some image of the dataset.
    unpaired: list[str]


class Survey(NamedTuple):
    """The upper folders of a dataset, from which the formats recognise their files."""

    folder: str
    folders: list[str]  # It and those below it, the shallowest first.
    image_folders: list[str]
    groups: list[FileGroup]

    def groups_with(self, suffixes: tuple[str, ...]) -> list[FileGroup]:
        return [group for group in self.groups if group.suffix in suffixes]

    def files_with(self, suffixes: tuple[str, ...]) -> list[str]:
        groups = self.groups_with(suffixes)
        return [file for group in groups for file in sorted(group.paired + group.unpaired)]


@memoized
def survey_of(view: DatasetView, top: str, suffixes: tuple[str, ...]) -> Survey:
    """Group the files that have one of `suffixes`. No file is opened."""
    folders, image_folders, image_stems = _upper_folders(view, top), [], set()
    label_stems: dict[tuple[str, str], list[str]] = {}  # By folder and suffix.
    for folder in filter(view.can_list, folders):
        stems_by_suffix = defaultdict(list)
        for name in view.listing(folder).files:
            stem, dot, suffix = name.rpartition(".")
            stems_by_suffix[dot + suffix].append(stem)
        if any(map(is_image_name, stems_by_suffix)):
            image_folders.append(folder)
        for suffix, stems in stems_by_suffix.items():
            if is_image_name(suffix):
                image_stems.update(stems)
            elif suffix.lower() in suffixes:
                label_stems[folder, suffix] = sorted(stems)

    groups = []
    for (folder, suffix), stems in label_stems.items():
        prefix, paired, unpaired = folder + os.sep, [], []
        for stem in stems:
            if stem in image_stems or ("%" in stem and plain_name(stem) in image_stems):
                paired.append(prefix + stem + suffix)
            else:
                unpaired.append(prefix + stem + suffix)
        groups.append(FileGroup(suffix.lower(), paired, sorted(unpaired)))
    return Survey(top, folders, image_folders, groups)


def _upper_folders(view: DatasetView, top: str) -> list[str]:
    folders: list[str] = []
    waiting = deque([(top, 0)])
    while waiting and len(folders) < _MAX_FOLDERS:
        folder, depth = waiting.popleft()
        folders.append(folder)
        if depth < _MAX_DEPTH and (folder == top or view.can_list(folder)):
            names = sorted(view.listing(folder).folders)
            waiting += [(os.path.join(folder, name), depth + 1) for name in names]
    return folders
