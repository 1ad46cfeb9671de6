"""Asking a store about its files, in as few requests as its listings allow."""

from __future__ import annotations

import errno

from yolo_data.errors import StorageError
from yolo_data.storage import paths, stores
from yolo_data.storage.retries import with_retries
from yolo_data.storage.stores import Entry, Stamp
from yolo_data.support.remembering import remembered


def reach(url: str) -> None:
    """Make sure that a store lets us in, so that a refusal is not taken for an empty dataset."""
    stores.renew_if_reconfigured()
    _homes().add(url)
    try:
        if with_retries(url, lambda: stores.store_of(url).entry(url)).is_folder:
            entries(url)
        else:
            _homes().add(paths.split_path(url)[0])
    except FileNotFoundError:
        pass
    except PermissionError as error:
        if "403" not in str(error) or not paths.is_http(url):  # It may only forbid listing.
            raise refusal(url, error) from None


def refusal(url: str, error: OSError) -> StorageError:
    stores.forget(url)  # Its credentials may be corrected in a file.
    return StorageError(
        f"Cannot read {paths.public_part(url)}: {error.strerror}. Check the URL, and the "
        "credentials in the environment."
    )


def entries(folder: str) -> dict[str, Entry]:
    listings = _listings()
    if folder not in listings:
        if _is_below_a_listing(folder) and not (entry(folder) or Entry(False)).is_folder:
            raise FileNotFoundError(errno.ENOENT, "No such file or directory")
        listings[folder] = with_retries(folder, lambda: stores.store_of(folder).entries(folder))
    return listings[folder]


def is_refused(folder: str) -> bool:
    try:
        entries(folder)
    except OSError as error:
        return isinstance(error, PermissionError)
    return False


def may_be_in_dataset(url: str) -> bool:
    """Outside a dataset a refusal means nothing, since a policy often hides all other prefixes."""
    return url not in _homes() and (
        _is_below_a_listing(url) or not _homes().isdisjoint(paths.parents(url))
    )


def entry(url: str) -> Entry | None:
    """Return None for a path that is missing, or hidden from us."""
    folder, name = paths.split_path(url)
    try:
        return entries(folder).get(name) if _is_below_a_listing(url) else _entry(url)
    except OSError:
        return None


def stamp(url: str) -> Stamp | None:
    """A folder's stamp stands for its names, as its time does on a drive."""
    found = entry(url)
    try:
        if found and found.is_folder:
            return stores.protocol.stamp_from_version(0, sorted(entries(url)))
        return found and (found.stamp or _entry(url).stamp)
    except OSError:
        return None


def _is_below_a_listing(url: str) -> bool:
    listings = _listings()
    return any(parent in listings for parent in paths.parents(url))


@remembered
def _entry(url: str) -> Entry:
    return with_retries(url, lambda: stores.store_of(url).entry(url))


@remembered
def _listings() -> dict[str, dict[str, Entry]]:
    return {}


@remembered
def _homes() -> set[str]:
    """The datasets that are being opened."""
    return set()


def reached(path: str) -> str:
    """Return a dataset's absolute path, or its URL once the store has answered."""
    place = paths.dataset_path(path)
    if paths.is_url(place):
        reach(place)
    return place
