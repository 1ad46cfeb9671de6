"""Any store that fsspec has a driver for."""

from __future__ import annotations

import errno
from contextlib import contextmanager
from typing import Any, Iterator

import fsspec

from yolo_data.errors import StorageError
from yolo_data.storage.retries import RateLimitError
from yolo_data.storage.stores.protocol import (
    Entry,
    ExpiredError,
    failure,
    failure_of_status,
    failure_of_tls,
    stamp_from_version,
)

_PACKAGES = {
    "s3": "s3fs",
    "s3a": "s3fs",
    "gs": "gcsfs",
    "gcs": "gcsfs",
    "az": "adlfs",
    "hf": "huggingface_hub",
}
# Each driver has its own word for a file's version. A checksum is better than a time.
_VERSION_KEYS = (
    *("ETag", "etag", "md5Hash", "crc32c", "blob_id", "xet_hash"),
    *("mtime", "LastModified", "last_modified", "modify", "updated", "created"),
)
# Drivers share no classes of errors. These words mark the ones that waiting does not cure.
_REFUSALS = (
    *("credential", "authenticat", "permission", "forbidden"),
    *("tokenretrieval", "notfound", "paramvalidation"),
)
_EXPIRED_CREDENTIALS = ("ExpiredToken", "TokenRefreshRequired")  # S3's codes.


class DriverStore:
    def __init__(self, top: str) -> None:
        scheme = top.partition(":")[0]
        try:
            driver = fsspec.get_filesystem_class(scheme)
        except ImportError as error:
            package = _PACKAGES.get(scheme)
            remedy = f"Install it with: pip install {package}" if package else str(error)
            raise StorageError(f"The driver for {scheme}:// is missing. {remedy}") from None
        except ValueError:
            raise StorageError(f"fsspec knows no driver for {scheme}://.") from None
        self._top, self._shared = top, None
        if getattr(driver, "async_impl", False):
            with translating():
                self._shared = self._connected(skip_instance_cache=True, **self._options())

    def entries(self, folder: str) -> dict[str, Entry]:
        with translating():
            self._driver.invalidate_cache()
            own = self._driver._strip_protocol(folder).strip("/")
            found = self._driver.ls(folder, detail=True)
        # The list may hold the folder's own marker, or the file that `folder` really is.
        named = {info["name"].strip("/"): info for info in found}
        return {path.rpartition("/")[2]: _entry(named[path]) for path in named if path != own}

    def entry(self, url: str) -> Entry:
        with translating():
            self._driver.invalidate_cache()
            return _entry(self._driver.info(url))

    def read(self, url: str, start: int, length: int | None) -> bytes:
        try:
            with translating():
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
        with translating():
            return int(self._driver.size(url))

    @property
    def _driver(self) -> Any:
        """A driver that is not asynchronous has one connection, so fsspec keeps one per thread."""
        return self._shared or self._connected()

    def _connected(self, **options: Any) -> Any:
        return fsspec.core.url_to_fs(self._top, **options)[0]

    def _options(self) -> dict[str, Any]:
        return {}


def _entry(info: dict[str, Any]) -> Entry:
    if info["type"] == "directory":
        return Entry(is_folder=True)
    version = next((str(info[key]) for key in _VERSION_KEYS if info.get(key)), "")
    return Entry(False, stamp_from_version(int(info.get("size") or 0), version))


@contextmanager
def translating() -> Iterator[None]:
    try:
        yield
    except (FileNotFoundError, NotADirectoryError, IsADirectoryError):
        raise failure(errno.ENOENT, "No such file or directory") from None
    except Exception as error:
        reason = str(error) or type(error).__name__
        if lasting := failure_of_tls(reason):
            raise lasting from None
        if _says_expired(error):
            raise ExpiredError(errno.EACCES, "the credentials have expired") from None
        reply = getattr(error, "response", None)
        statuses = (getattr(o, n, 0) for o in (error, reply) for n in ("status_code", "code"))
        if status := next((each for each in statuses if each in range(400, 600)), None):
            raise failure_of_status(status, reason, getattr(reply, "headers", {})) from None
        words = f"{type(error).__name__} {reason.partition(':')[0][:12]}".lower()
        is_refusal = isinstance(error, (ValueError, TypeError)) or any(
            w in words for w in _REFUSALS
        )
        is_refusal = is_refusal or getattr(error, "errno", None) == errno.EINVAL
        raise failure(errno.EACCES if is_refusal else errno.EIO, reason) from None


def _says_expired(error: Exception) -> bool:
    """s3fs raises a plain OSError from botocore's, which holds the reply."""
    reply = getattr(error.__cause__, "response", None)
    return isinstance(reply, dict) and reply.get("Error", {}).get("Code") in _EXPIRED_CREDENTIALS
