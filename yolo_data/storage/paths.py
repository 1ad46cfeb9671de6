"""Arithmetic on paths that may be URLs. `os.path` would merge the two slashes of `s3://`."""

from __future__ import annotations

import os
import posixpath
import re
from pathlib import Path
from typing import Any, Iterable, Iterator, Union
from urllib.parse import unquote

from yolo_data.errors import DataError
from yolo_data.redaction import without_password

StrPath = Union[str, "os.PathLike[str]"]
_TOP = re.compile(r"[A-Za-z][\w+.-]+://[^/]*")
_CHAINED = re.compile(r"(?:\w+::)+\w+://|\w+://.*::\w+://")
# An @ in a query that directly follows the host does not end a password.
_USER_OR_QUERY = re.compile(r"(?<=//)(?![^/@:]*(?::\d+)?[?#])[^/]*@|[?#].*", re.S)


class Link(str):
    """A web address that is used as it is. Any other URL here is a plain path, not yet encoded."""

    def __repr__(self) -> str:
        return repr(public_part(self))


def is_url(path: str) -> bool:
    return "://" in path and _TOP.match(path) is not None


def is_http(path: str) -> bool:
    return path[:8].lower().startswith(("http://", "https://"))


def top_of(url: str) -> str:
    """Return a URL's scheme, and its bucket or host."""
    return _TOP.findall(url)[0]


def public_part(path: str) -> str:
    """Return a whole URL without its login and its query: the name of what it leads to."""
    if "://" not in path:
        return path
    path = without_password(path)
    return _USER_OR_QUERY.sub("", path) if is_http(path) else path.partition("?")[0]


def dataset_path(given: str) -> str:
    """Return the absolute form of what a user has named. Every path of an index starts with it."""
    if given.startswith("file://"):
        return os.path.abspath(unquote(given[len("file://") :]))
    if _CHAINED.match(given):
        raise DataError("URLs that are chained with '::' are not read. Name the store's own URL.")
    if not is_url(given):
        return os.path.abspath(given)
    if public_part(given) != given:
        raise DataError(
            f"The URL of {public_part(given)} has a password or a query, which would end up in "
            "caches and messages. Put credentials in the environment, or in ~/.netrc for HTTP."
        )
    scheme, _, location = given.partition("://")
    if is_http(given):
        location = unquote(location)
    return normal(f"{scheme.lower()}://{location}")


def normal(path: str) -> str:
    if not is_url(path):
        return os.path.normpath(path)
    top = top_of(path)
    return top + posixpath.normpath("/" + path[len(top) :].lstrip("/")).rstrip("/")


def resolved(base_folder: str, *written: str) -> str:
    """Follow a path that a dataset's file gives. It cannot lead out of `base_folder`'s store."""
    if not is_url(base_folder):
        return os.path.abspath(os.path.join(base_folder, *written))
    top = top_of(base_folder)
    return normal(top + os.path.join(base_folder[len(top) :] or "/", *written))


def split_path(path: str) -> tuple[str, str]:
    """Return a path's folder and its name. A bucket is its own parent, as the root folder is."""
    if not is_url(path):
        return os.path.split(path)
    if path == top_of(path):
        return path, ""
    parent, _, name = path.rpartition("/")
    return parent, name


def parents(path: str) -> Iterator[str]:
    """Yield the folders around a path, the nearest first."""
    while (parent := split_path(path)[0]) != path:
        yield parent
        path = parent


def dataset_holding(file: Path, datasets: Iterable[Any]) -> Path | None:
    """Return the local dataset that a real path lies in, if any. Nothing may be written there."""
    roots = (real_path(root) for root in datasets if root and not is_url(os.fspath(root)))
    return next((root for root in roots if root in (file, *file.parents)), None)


def follow_links(path: str) -> str:
    return path if is_url(path) else os.path.realpath(path)


def real_path(path: Any) -> Path:
    return Path(os.path.realpath(os.path.expanduser(path)))
