"""Asking a store about its files, in as few requests as its listings allow."""

from __future__ import annotations

import errno
from http import HTTPStatus

from yolo_data.errors import StorageError
from yolo_data.storage import paths, stores
from yolo_data.storage.retries import Retrier
from yolo_data.storage.stores.protocol import Entry, RefusalError, Stamp, stamp_from_version


class RemoteListings:
    """Remembers what stores have answered, and answers from a folder's listing where it can."""

    def __init__(self, retrier: Retrier) -> None:
        self._retrier = retrier
        self._listings: dict[str, dict[str, Entry]] = {}
        self._entries: dict[str, Entry] = {}  # Those that were asked for one by one.
        self._datasets: set[str] = set()  # The URLs that are being opened.

    def reach(self, url: str) -> None:
        """Check that a store lets us in, so that a refusal is not taken for an empty dataset."""
        stores.renew_if_reconfigured()
        self._datasets.add(url)
        store = stores.store_of(url)
        try:
            if self._retrier.run(url, store.entry, url, is_first=not store.has_worked).is_folder:
                self.entries(url)
            else:
                self._datasets.add(paths.split_path(url)[0])
        except FileNotFoundError:
            pass
        except PermissionError as error:
            is_forbidden = isinstance(error, RefusalError) and error.status == HTTPStatus.FORBIDDEN
            if not (is_forbidden and paths.is_http(url)):  # A web server may only forbid listing.
                raise refusal_error(url, error) from None

    def entries(self, folder: str) -> dict[str, Entry]:
        if folder not in self._listings:
            if self._is_below_a_listing(folder):
                entry = self.entry(folder)
                if entry is None or not entry.is_folder:
                    raise FileNotFoundError(errno.ENOENT, "No such file or directory")
            store = stores.store_of(folder)
            self._listings[folder] = self._retrier.run(folder, store.entries, folder)
        return self._listings[folder]

    def entry(self, url: str) -> Entry | None:
        """Return None for a path that is missing, or hidden from us."""
        folder, name = paths.split_path(url)
        try:
            if self._is_below_a_listing(url):
                return self.entries(folder).get(name)
            return self._single_entry(url)
        except OSError:
            return None

    def stamp(self, url: str) -> Stamp | None:
        """A folder's stamp stands for its names, as its time does on a drive."""
        entry = self.entry(url)
        if entry is None:
            return None
        try:
            if entry.is_folder:
                return stamp_from_version(0, sorted(self.entries(url)))
            return entry.stamp or self._single_entry(url).stamp
        except OSError:
            return None

    def is_refused(self, folder: str) -> bool:
        try:
            self.entries(folder)
        except OSError as error:
            return isinstance(error, PermissionError)
        return False

    def may_be_in_dataset(self, url: str) -> bool:
        """Outside a dataset a refusal means nothing, since a policy often hides other prefixes."""
        if url in self._datasets:
            return False
        return self._is_below_a_listing(url) or not self._datasets.isdisjoint(paths.parents(url))

    def _is_below_a_listing(self, url: str) -> bool:
        return any(parent in self._listings for parent in paths.parents(url))

    def _single_entry(self, url: str) -> Entry:
        if url not in self._entries:
            self._entries[url] = self._retrier.run(url, stores.store_of(url).entry, url)
        return self._entries[url]


def refusal_error(url: str, error: OSError) -> StorageError:
    stores.forget(url)  # The user may correct its credentials in a file, and try again.
    return StorageError(
        f"Cannot read {paths.public_part(url)}: {error.strerror}. Check the URL, and the "
        "credentials in the environment."
    )
