"""Any store that fsspec has a driver for, and the Hugging Face Hub."""

from __future__ import annotations

import errno
import sys
from contextlib import contextmanager, suppress
from typing import Any, Iterator

import fsspec

from yolo_data.errors import StorageError
from yolo_data.storage.paths import Link
from yolo_data.storage.retries import NoConnectionError, RateLimitError
from yolo_data.storage.stores.protocol import (
    Entry,
    ExpiredError,
    RefusalError,
    failure,
    failure_of_status,
    public_reason,
    stamp_from_version,
)
from yolo_data.storage.stores.web import WebStore, failure_to_connect

_PACKAGES = {
    "s3": "s3fs",
    "s3a": "s3fs",
    "gs": "gcsfs",
    "gcs": "gcsfs",
    "az": "adlfs",
    "hf": "huggingface_hub",
}
# Each driver has another key for a file's version. A checksum is better than a time.
_VERSION_KEYS = (
    *("ETag", "etag", "md5Hash", "crc32c", "blob_id", "xet_hash"),
    *("mtime", "LastModified", "last_modified", "modify", "updated", "created"),
)
# Drivers share no classes of errors. These are the ones that waiting does not cure, by module. None
# of the modules is imported for this, since an error can only come from one that is loaded.
_REFUSALS = {
    "botocore.exceptions": (
        "NoCredentialsError",
        "PartialCredentialsError",
        "CredentialRetrievalError",
        "UnknownCredentialError",
        "TokenRetrievalError",
        "ProfileNotFound",
        "ConfigNotFound",
        "ParamValidationError",
    ),
    "azure.core.exceptions": ("ClientAuthenticationError", "ResourceNotFoundError"),
    "google.auth.exceptions": ("DefaultCredentialsError",),
    "huggingface_hub.errors": ("LocalTokenNotFoundError",),
    "paramiko.ssh_exception": ("AuthenticationException",),
    "smbprotocol.exceptions": ("SMBAuthenticationError",),
}
_EXPIRED_CREDENTIALS = ("ExpiredToken", "TokenRefreshRequired")  # S3's codes.


class DriverStore:
    """A Store that passes each request to a driver. `options` are for an asynchronous one."""

    def __init__(self, top: str, **options: Any) -> None:
        scheme = top.partition(":")[0]
        try:
            driver = fsspec.get_filesystem_class(scheme)
        except ImportError as error:
            package = _PACKAGES.get(scheme)
            remedy = f"Install it with: pip install {package}" if package else str(error)
            raise StorageError(f"The driver for {scheme}:// is missing. {remedy}") from None
        except ValueError:
            raise StorageError(f"fsspec knows no driver for {scheme}://.") from None
        self._top, self._scheme = top, scheme
        self._shared_driver = None
        if getattr(driver, "async_impl", False):
            with self._translating():
                self._shared_driver = self._connected(skip_instance_cache=True, **options)

    def entries(self, folder: str) -> dict[str, Entry]:
        with self._translating():
            self._driver.invalidate_cache()
            folder_path = self._driver._strip_protocol(folder).strip("/")
            found = self._driver.ls(folder, detail=True)
        # The list may hold the marker of the folder itself, or the file that `folder` really is.
        by_path = {info["name"].strip("/"): info for info in found}
        by_path.pop(folder_path, None)
        return {path.rpartition("/")[2]: _entry(info) for path, info in by_path.items()}

    def entry(self, url: str) -> Entry:
        with self._translating():
            self._driver.invalidate_cache()
            return _entry(self._driver.info(url))

    def read(self, url: str, start: int, length: int | None) -> bytes:
        try:
            with self._translating():
                return bytes(self._read(url, start, length))
        except RateLimitError:
            raise
        except OSError as error:  # Stores refuse a range that starts at the end of a file.
            if length and error.errno != errno.ENOENT and self._size_of(url) <= start:
                return b""
            raise

    def _read(self, url: str, start: int, length: int | None) -> Any:
        driver = self._driver
        if length is None:
            return driver.cat_file(url)
        if type(driver).cat_file is fsspec.AbstractFileSystem.cat_file:
            # It opens a buffered file, which by default reads 5 MB past the range.
            return driver.cat_file(url, start=start, end=start + length, cache_type="none")
        return driver.cat_file(url, start=start, end=start + length)

    def _size_of(self, url: str) -> int:
        with self._translating():
            return int(self._driver.size(url))

    @property
    def _driver(self) -> Any:
        """A driver that is not asynchronous has one connection, so fsspec keeps one per thread."""
        return self._shared_driver or self._connected()

    @contextmanager
    def _translating(self) -> Iterator[None]:
        """Turn whatever the driver raises into an OSError that says whether to try again."""
        try:
            yield
        except Exception as error:
            raise _failure_of(error, self._scheme) from None

    def _connected(self, **options: Any) -> Any:
        return fsspec.core.url_to_fs(self._top, **options)[0]


class HubStore(DriverStore):
    """The Hub's driver lists the folders, and we fetch the files.

    The driver would list a file's folder again on each thread, and would sleep through a rate
    limit, which we could not tell from a hung request.
    """

    def __init__(self, top: str) -> None:
        super().__init__(top)
        from huggingface_hub.utils import build_hf_headers  # It comes with the driver.

        with self._translating():
            self._resolver = self._connected(skip_instance_cache=True)
            token = build_hf_headers(token=self._resolver.token).get("authorization")
        login = {"Authorization": token} if token else {}
        self._hub = WebStore(self._resolver.endpoint, headers=login)
        self._file_host: WebStore | None = None  # Where large files lie. It gets no token.
        self._file_links: dict[str, Link | None] = {}

    def read(self, url: str, start: int, length: int | None) -> bytes:
        """The driver is asked after a refusal, since it may have settings that we lack."""
        if link := self._link(url):
            with suppress(PermissionError):
                if start:
                    return self._read_part(link, start, length)
                return self._hub.read(link, start, length)
        return super().read(url, start, length)

    def _link(self, url: str) -> Link | None:
        """Return None for a file that is not in a repository, such as one in a bucket."""
        from huggingface_hub import hf_hub_url

        with self._translating():
            file = self._resolver.resolve_path(url)
            if not hasattr(file, "repo_id"):
                return None
            address = hf_hub_url(
                file.repo_id,
                file.path_in_repo,
                repo_type=file.repo_type,
                revision=file.revision,
                endpoint=self._resolver.endpoint,
            )
        return Link(address)

    def _read_part(self, link: Link, start: int, length: int | None) -> bytes:
        """The Hub limits its requests, so ask it only once where a large file is stored."""
        if link not in self._file_links:
            self._file_links[link] = self._hub.redirect_to_another_host(link)
        if file_link := self._file_links.get(link):
            self._file_host = self._file_host or WebStore(file_link, headers={})
            try:
                return self._file_host.read(file_link, start, length)
            except (PermissionError, FileNotFoundError):  # Such a link expires.
                self._file_links.pop(link, None)
        return self._hub.read(link, start, length)


def _entry(info: dict[str, Any]) -> Entry:
    if info["type"] == "directory":
        return Entry(is_folder=True)
    version = next((str(info[key]) for key in _VERSION_KEYS if info.get(key)), "")
    return Entry(False, stamp_from_version(int(info.get("size") or 0), version))


def _failure_of(error: Exception, scheme: str) -> OSError:
    if isinstance(error, (FileNotFoundError, NotADirectoryError, IsADirectoryError)):
        return failure(errno.ENOENT, "No such file or directory")
    no_connection = failure_to_connect(error)
    if isinstance(no_connection, RefusalError):
        return no_connection
    s3_reply = botocore_reply(error)
    if s3_reply.get("Error", {}).get("Code") in _EXPIRED_CREDENTIALS:
        return ExpiredError("the credentials have expired")
    reason = str(error) or type(error).__name__
    if status := _error_status(error):
        headers = getattr(getattr(error, "response", None), "headers", {})
        return failure_of_status(status, reason, headers)
    if _is_refusal(error, scheme):
        return RefusalError(reason, s3_reply.get("ResponseMetadata", {}).get("HTTPStatusCode"))
    if no_connection:  # The driver's reason names the endpoint, which the URL may not.
        return NoConnectionError(errno.EIO, public_reason(reason))
    return failure(errno.EIO, reason)


def botocore_reply(error: Exception) -> dict[str, Any]:
    """Return S3's reply, or an empty dict. s3fs raises an OSError from the error that holds it."""
    reply = getattr(error.__cause__, "response", None)
    return reply if isinstance(reply, dict) else {}


def _error_status(error: Exception) -> int | None:
    """Find an HTTP status of failure, wherever the driver's library keeps it."""
    for holder in (error, getattr(error, "response", None)):
        for name in ("status_code", "code"):
            status = getattr(holder, name, None)
            if isinstance(status, int) and status in range(400, 600):
                return status
    return None


def _is_refusal(error: Exception, scheme: str) -> bool:
    if isinstance(error, (PermissionError, ValueError, TypeError)):
        return True
    if isinstance(error, OSError) and error.errno == errno.EINVAL:
        return True
    if _PACKAGES.get(scheme) == "gcsfs" and type(error) is OSError and error.errno is None:
        return True  # That is all that gcsfs makes of the status 403.
    return any(
        isinstance(error, getattr(sys.modules.get(module), name, ()))
        for module, names in _REFUSALS.items()
        for name in names
    )
