"""The certificates and the proxy that the environment chooses for a connection."""

from __future__ import annotations

import errno
import importlib
import os
import socket
import ssl
from dataclasses import dataclass
from typing import Any

import requests.utils
import urllib3

from yolo_data.errors import StorageError
from yolo_data.storage.retries import NoConnectionError
from yolo_data.storage.stores.protocol import RefusalError

CONNECTIONS = 128
_NOT_TLS = "WRONG_VERSION_NUMBER"  # OpenSSL's code for a reply that is not TLS.
_NO_CONNECTION = (errno.ECONNREFUSED, errno.EHOSTUNREACH, errno.ENETUNREACH)
_CERTIFICATE_VARIABLES = ("REQUESTS_CA_BUNDLE", "CURL_CA_BUNDLE", "AWS_CA_BUNDLE", "SSL_CERT_FILE")


@dataclass(frozen=True)
class Certificates:
    """The authorities to trust: a PEM file, or a folder that `openssl rehash` has prepared."""

    path: str = requests.utils.DEFAULT_CA_BUNDLE_PATH
    setting: str = "certifi"  # What chose the path, for a message.

    @classmethod
    def from_environment(cls) -> Certificates:
        for name in _CERTIFICATE_VARIABLES:
            if os.environ.get(name):
                return cls(os.environ[name], name)
        return cls()

    @property
    def is_folder(self) -> bool:
        return os.path.isdir(self.path)

    def context(self) -> ssl.SSLContext:
        """Raises StorageError if they cannot be loaded, since waiting does not cure that."""
        if self.is_folder:
            return ssl.create_default_context(capath=self.path)
        try:
            return ssl.create_default_context(cafile=self.path)
        except OSError as error:
            cause = "it is not in PEM format" if isinstance(error, ssl.SSLError) else error.strerror
            raise StorageError(
                f"{self.setting} names {self.path}, which gives no certificates: {cause}. "
                "Set it to a PEM file of the authorities that you trust."
            ) from None


def failure_to_connect(error: BaseException) -> OSError | None:
    """Find, among an error's causes, why no connection was made. Waiting cures no fault of TLS."""
    causes = [error]
    for cause in causes:  # The list grows as it is walked.
        if isinstance(cause, ssl.SSLCertVerificationError):
            return RefusalError("the server's certificate is not trusted")
        if isinstance(cause, ssl.SSLError) and getattr(cause, "reason", "") == _NOT_TLS:
            return RefusalError("the server speaks plain HTTP, not HTTPS")
        if isinstance(cause, socket.gaierror):
            return NoConnectionError(errno.EIO, "the host's name was not found")
        if isinstance(cause, OSError) and cause.errno in _NO_CONNECTION:
            return NoConnectionError(errno.EIO, os.strerror(cause.errno).lower())
        for inner in (cause.__cause__, cause.__context__, *cause.args):
            if isinstance(inner, BaseException) and not any(inner is each for each in causes):
                causes.append(inner)
    if any(isinstance(cause, urllib3.exceptions.ProxyError) for cause in causes):
        return NoConnectionError(errno.EIO, "the proxy made no connection to the server")
    return None


def proxy_for(url: str) -> str | None:
    proxy = requests.utils.select_proxy(url, requests.utils.get_environ_proxies(url))
    if not proxy:
        return None
    return proxy if "://" in proxy else f"http://{proxy}"


def is_socks(proxy: str) -> bool:
    return proxy.lower().startswith("socks")


def connection_pool(proxy: str | None, certificates: Certificates) -> urllib3.PoolManager:
    """Raises StorageError for a proxy that cannot be used. No message shows its password."""
    trust = "ca_cert_dir" if certificates.is_folder else "ca_certs"
    options: Any = {"maxsize": CONNECTIONS, trust: certificates.path}
    if proxy is None:
        return urllib3.PoolManager(**options)
    try:
        login = requests.utils.get_auth_from_url(proxy)
        if is_socks(proxy):
            return _socks_manager()(proxy, *login, **options)
        headers = login_header(login, "proxy_basic_auth")
        return urllib3.ProxyManager(proxy, proxy_headers=headers, **options)
    except StorageError:
        raise
    except ValueError:
        raise StorageError(
            "The proxy in https_proxy, http_proxy or all_proxy is not an HTTP or SOCKS address. "
            "Correct it, or name the store's host in no_proxy."
        ) from None


def login_header(login: tuple[str, str] | None, kind: str) -> dict[str, str]:
    """`kind` is urllib3's keyword: `basic_auth` or `proxy_basic_auth`."""
    options: Any = {kind: ":".join(login)} if login and any(login) else {}
    return urllib3.make_headers(**options)


def _socks_manager() -> Any:
    try:
        importlib.import_module("socks")  # Without it, urllib3 would warn as well as raise.
    except ImportError:
        raise StorageError(
            "The environment names a SOCKS proxy, which needs PySocks. Install it with: "
            "pip install PySocks. Or name the store's host in no_proxy."
        ) from None
    from urllib3.contrib.socks import SOCKSProxyManager

    return SOCKSProxyManager
