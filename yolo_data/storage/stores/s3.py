"""S3, and the stores that speak its protocol.

A request through botocore holds the GIL for longer than an image takes to decode. So we only
sign a link, and a plain HTTP client fetches that, for a fraction of the cost.
"""

from __future__ import annotations

import os
import threading
import time
from contextlib import contextmanager, suppress
from http import HTTPStatus
from typing import Any, Iterator, NamedTuple
from urllib.parse import parse_qs, quote, urlsplit

import fsspec
import fsspec.asyn
import requests.utils

from yolo_data.errors import StorageError
from yolo_data.storage.paths import Link
from yolo_data.storage.retries import RateLimitError
from yolo_data.storage.stores.drivers import DriverStore, botocore_reply
from yolo_data.storage.stores.protocol import Entry, ExpiredError, RefusalError, public_reason
from yolo_data.storage.stores.web import CONNECTIONS, Certificates, WebStore, is_socks
from yolo_data.support.log import logger

_MOST_FAILED_LINKS = 8  # In a row, where the driver succeeds. Links are then given up.
_VALID_SECONDS = 900
_RENEWAL_SECONDS = 60.0  # botocore renews temporary credentials ten minutes before they expire.
_CONFIG = {
    "max_pool_connections": CONNECTIONS,
    "retries": {"total_max_attempts": 1},  # Retrier retries, for the time that was set.
    "signature_version": "s3v4",
}


class S3Store(DriverStore):
    def __init__(self, top: str) -> None:
        configured = fsspec.config.conf.get("s3", {}).get("config_kwargs", {})
        super().__init__(top, config_kwargs={**_CONFIG, **configured}, use_listings_cache=False)
        self._bucket = top.partition("//")[2]
        with self._translating():
            client = self._driver.s3
        _check_proxy(client.meta.endpoint_url, client.meta.config.proxies)
        self._certificates = _checked_certificates(self._driver)
        self._signer: LinkSigner | None = None
        self._web: WebStore | None = None
        self._failed_links = 0
        self._uses_links = True
        self._lock = threading.Lock()

    def entry(self, url: str) -> Entry:
        with self._recognising_expiry():
            return super().entry(url)

    def read(self, url: str, start: int, length: int | None) -> bytes:
        """The driver is asked if a link fails, since it may have settings that a link lacks."""
        if not self._uses_links:
            return self._read_by_driver(url, start, length)
        failed_before = self._failed_links
        try:
            content = self._read_by_link(url, start, length)
        except RateLimitError:
            raise
        except (OSError, StorageError) as error:
            reason = public_reason(str(getattr(error, "strerror", None) or error))
        else:
            self._failed_links = 0
            return content
        if self._signer:
            self._signer.forget()
        content = self._read_by_driver(url, start, length)
        self._failed_links = failed_before + 1  # Threads that fail together count once.
        if self._failed_links >= _MOST_FAILED_LINKS:
            self._give_up_links(reason)
        return content

    def _read_by_driver(self, url: str, start: int, length: int | None) -> bytes:
        with self._recognising_expiry():
            return super().read(url, start, length)

    @contextmanager
    def _recognising_expiry(self) -> Iterator[None]:
        """A reply to HEAD has no body that would give the cause, so a listing is asked for too."""
        try:
            yield
        except RefusalError as refusal:
            if refusal.status == HTTPStatus.BAD_REQUEST:
                try:
                    with self._translating():
                        self._driver.call_s3("list_objects_v2", Bucket=self._bucket, MaxKeys=1)
                except ExpiredError:
                    raise
                except RefusalError:
                    pass
            raise

    def _read_by_link(self, url: str, start: int, length: int | None) -> bytes:
        with self._translating():
            signer = self._signer or self._new_signer()
            link = signer.link(url)
        self._web = self._web or WebStore(link, signer.headers, self._certificates)
        return self._web.read(link, start, length)

    def _new_signer(self) -> LinkSigner:
        with self._lock:
            self._signer = self._signer or LinkSigner(self._driver_in(self._region()))
            return self._signer

    def _region(self) -> str | None:
        """S3 names a bucket's region even when it refuses the request."""
        try:
            reply = self._driver.call_s3("head_bucket", Bucket=self._bucket)
        except OSError as error:
            reply = botocore_reply(error)
            if not reply:
                raise
        region: str | None = reply["ResponseMetadata"]["HTTPHeaders"].get("x-amz-bucket-region")
        return region

    def _driver_in(self, region: str | None) -> Any:
        """The driver follows a bucket to its region for a request, but not for a link."""
        if region is None:
            return self._driver
        meta, config = self._driver.s3.meta, dict(self._driver.config_kwargs)
        s3_config = meta.config.s3 or {}
        if meta.endpoint_url.endswith(".amazonaws.com") and "addressing_style" not in s3_config:
            # Links would otherwise lead to the global endpoint, which lacks the newer regions.
            config["s3"] = {**s3_config, "addressing_style": "virtual"}
        elif region == meta.region_name:
            return self._driver
        return self._connected(
            skip_instance_cache=True,
            session=self._driver.session,
            config_kwargs=config,
            client_kwargs={**self._driver.client_kwargs, "region_name": region},
        )

    def _give_up_links(self, reason: str) -> None:
        with self._lock:
            if self._uses_links:
                message = "Signed links to %s do not work (%s), so s3fs reads it, which is slower."
                logger.warning(message, self._top, reason)
            self._uses_links = False


def _check_proxy(endpoint: str, configured: dict[str, str] | None) -> None:
    """botocore would take the word `socks5` for the proxy's host."""
    proxies = requests.utils.get_environ_proxies(endpoint) if configured is None else configured
    scheme = urlsplit(endpoint).scheme
    if is_socks(proxies.get(scheme, "")):
        raise StorageError(
            f"The driver for s3:// cannot use the SOCKS proxy in {scheme}_proxy. Name an HTTP "
            "proxy there, or name the store's host in no_proxy."
        )


def _checked_certificates(driver: Any) -> Certificates:
    """Return the certificates that botocore chooses. Every request fails if they do not load."""
    choices = {
        "s3fs's client_kwargs.verify": driver.client_kwargs.get("verify"),
        "AWS_CA_BUNDLE": driver.session.get_config_variable("ca_bundle"),
        "REQUESTS_CA_BUNDLE": os.environ.get("REQUESTS_CA_BUNDLE"),
    }
    for setting, path in choices.items():
        if isinstance(path, bool):
            break
        if path:
            certificates = Certificates(path, setting)
            if certificates.is_folder:
                raise StorageError(
                    f"{setting} names the folder {path}, and the driver for s3:// needs a file. "
                    "Set AWS_CA_BUNDLE to a PEM file of the authorities that you trust."
                )
            certificates.context()
            return certificates
    return Certificates.from_environment()


class _Pattern(NamedTuple):
    """What the links to one bucket have in common."""

    base: str  # A link up to its object's key.
    auth: Any  # botocore's signer, or None for a bucket that is read anonymously.
    headers: dict[str, str]

    def link(self, key: str) -> str:
        from botocore.awsrequest import AWSRequest  # It comes with the driver.

        request = AWSRequest("GET", self.base + _quoted(key), self.headers)
        if self.auth:
            self.auth.add_auth(request)
        return str(request.url)


class LinkSigner:
    """Signs links to objects, on any thread.

    For each link, the driver resolves the endpoint again, on the thread of its event loop. That
    costs several times as much as the signature. So the driver signs one link a minute, and the
    others follow its pattern.
    """

    def __init__(self, driver: Any) -> None:
        self._driver = driver
        # The signature covers these, so each request must send them.
        self.headers = {"x-amz-request-payer": "requester"} if driver.req_kw else {}
        self._patterns: dict[str, tuple[float, _Pattern | None]] = {}  # By bucket, with an expiry.

    def link(self, url: str) -> Link:
        bucket, key, version = self._driver.split_path(url)
        pattern = None if version else self._pattern(url, bucket, key)
        return Link(pattern.link(key) if pattern else self._drivers_link(url))

    def forget(self) -> None:
        """Ask the driver again, since its credentials may have changed."""
        self._patterns = {}

    def _drivers_link(self, url: str) -> str:
        return str(self._driver.sign(url, expiration=_VALID_SECONDS, **self._driver.req_kw))

    def _pattern(self, url: str, bucket: str, key: str) -> _Pattern | None:
        expiry, pattern = self._patterns.get(bucket, (0.0, None))
        if time.time() >= expiry:  # Unlike the monotonic clock, it runs while the host sleeps.
            pattern = self._pattern_of(self._drivers_link(url), key)
            self._patterns[bucket] = (time.time() + _RENEWAL_SECONDS, pattern)
        return pattern

    def _pattern_of(self, model: str, key: str) -> _Pattern | None:
        """`model` is the driver's link. Give None if ours differs, as for a directory bucket."""
        base = model.partition("?")[0][: -len(_quoted(key))]
        # The driver's signer is not among its public attributes, and may change.
        with suppress(AttributeError, KeyError, TypeError, ValueError):
            auth = self._auth_of(model) if "?" in model else None
            pattern = _Pattern(base, auth, self.headers)
            if _without_time(pattern.link(key)) == _without_time(model):
                return pattern
        return None

    def _auth_of(self, model: str) -> Any:
        (scope,) = parse_qs(urlsplit(model).query)["X-Amz-Credential"]
        region, service, _ = scope.split("/")[-3:]
        new_auth = self._driver.s3._request_signer.get_auth_instance
        return fsspec.asyn.sync(
            self._driver.loop, new_auth, service, region, "s3v4-query", expires=_VALID_SECONDS
        )


def _quoted(key: str) -> str:
    return quote(key, safe="/~")


def _without_time(link: str) -> tuple[str, dict[str, list[str]]]:
    address, _, query = link.partition("?")
    values = parse_qs(query)
    for name in ("X-Amz-Date", "X-Amz-Signature"):
        values.pop(name, None)
    return address, values
