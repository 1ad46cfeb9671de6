"""The files and folders of a dataset, as one open sees them."""

from __future__ import annotations

import functools
import os
from typing import Any, Callable, Iterator, NamedTuple, TypeVar, cast

from yolo_data.errors import DataError, StorageError
from yolo_data.storage import files, textfiles

Function = TypeVar("Function", bound=Callable[..., Any])


def memoized(function: Function) -> Function:
    """Keep a function's results in the `memo` of its first argument, a view or a ReadContext.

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
    """Asks storage each question once, and keeps what is worked out from the answers."""

    def __init__(self) -> None:
        self.memo: dict[Any, Any] = {}

    def exists(self, path: str) -> bool:
        return files.exists(path)

    def is_file(self, path: str) -> bool:
        return files.is_file(path)

    def is_folder(self, path: str) -> bool:
        return files.is_folder(path)

    def can_list(self, folder: str) -> bool:
        return files.can_list(folder)

    def read_text(self, path: str, limit: int) -> str:
        return textfiles.read_text(path, limit)

    def head_of(self, path: str, byte_count: int) -> str:
        return textfiles.head_of(path, byte_count)

    @memoized
    def listing(self, folder: str) -> FolderListing:
        """List a folder. One that does not exist is empty."""
        try:
            return FolderListing(*files.listing(folder))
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
        real_folder = files.real_path(folder)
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
