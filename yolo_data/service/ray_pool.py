"""Servers as Ray actors. Ray places and restarts them, and batches still travel by Flight."""

from __future__ import annotations

import datetime
import ipaddress
import os
import threading
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any, Callable

from yolo_data.config import Config, loader_settings
from yolo_data.errors import DataError
from yolo_data.index import Index
from yolo_data.reading import Data, paths_in
from yolo_data.redaction import redacted
from yolo_data.service.access import LOOPBACK, Certificate, Credentials, Endpoint, Token
from yolo_data.service.clients import ServerLimits
from yolo_data.service.connection import Locator
from yolo_data.service.protocol import UnavailableError
from yolo_data.service.remote_loader import RemoteLoader
from yolo_data.service.served_data import ServedData
from yolo_data.storage.paths import StrPath, is_url
from yolo_data.support.arguments import whole_number
from yolo_data.support.imports import MissingExtraError, import_extra
from yolo_data.support.log import verbosity

_CLOCK_SKEW = datetime.timedelta(days=1)
_LIFETIME = datetime.timedelta(days=3650)  # Its key is never stored, so it ends with the server.


class RayPool:
    """Starts servers on the Ray cluster that `ray.init` has joined, and does not wait for them.

    Each makes its own token and TLS certificate, unless you give them, and `loader` gets both
    through Ray. On a cluster of one node, and given neither, they listen only on loopback.

    Args:
        data: A dataset, at a path that every node can read.
        cfg: From `load_config`. The default is `training-640.yaml`.
        servers: How many actors.
        num_cpus, num_gpus: What Ray reserves for each. With a GPU, a server renders on it.
        port: The first server's, and the others take those after it. 0 takes any free ones.
        token_file: For clients other than `loader`. The default is the variable `YOLO_DATA_TOKEN`.
        tls_cert, tls_key: PEM files, read here. The certificate must name the nodes' addresses.
        no_tls: Send the token and the images in the clear, on a network that you trust.
        max_batch_size, max_clients, max_memory_gb: Each server's limits.
        verbose: As for a Loader. It holds for the servers, and is the default of `loader`.
    """

    def __init__(
        self,
        data: Data,
        cfg: Config | None = None,
        *,
        servers: int = 2,
        num_cpus: int = 1,
        num_gpus: float = 0,
        port: int = 0,
        token_file: StrPath | None = None,
        tls_cert: StrPath | None = None,
        tls_key: StrPath | None = None,
        no_tls: bool = False,
        max_batch_size: int = ServerLimits.max_batch_size,
        max_clients: int = ServerLimits.max_clients,
        max_memory_gb: float | None = None,
        verbose: bool = True,
    ) -> None:
        self._ray = ray = import_extra("ray", "ray")
        import_extra("pyarrow.flight", "ray")
        servers = whole_number("servers", servers, 1)
        num_cpus = whole_number("num_cpus", num_cpus, 1)
        limits = ServerLimits(num_cpus, max_batch_size, max_clients, max_memory_gb)
        token, certificate = Token.find(token_file), Certificate.read(tls_cert, tls_key)
        endpoint = Endpoint(LOOPBACK, 0, token, certificate, no_tls)
        port = whole_number("port", port, 0)
        ports = range(port, port + servers) if port else [0] * servers
        endpoints = [replace(endpoint, port=each) for each in ports]
        device = "cuda" if num_gpus else "cpu"
        open_data = partial(ServedData, _absolute(data), loader_settings(cfg), device, num_cpus)
        if not ray.is_initialized():
            raise DataError("Join a Ray cluster first, or start one, with ray.init().")
        options = {"num_cpus": num_cpus, "num_gpus": num_gpus}
        options.update(max_restarts=-1, max_task_retries=-1)  # A call waits through a restart.
        node_count = sum(node["Alive"] for node in ray.nodes())
        is_local = not token and not certificate and node_count == 1
        if is_local:
            options["scheduling_strategy"] = _on_this_node(ray)
        elif not certificate and not no_tls:
            import_extra("cryptography.x509", "ray")
        actor_class = ray.remote(_ServerActor).options(**options)
        self._loader_defaults: dict[str, Any] = {"no_tls": no_tls, "verbose": verbose}
        self._locators: list[_ActorLocator] = []
        for number, endpoint in enumerate(endpoints):
            actor = actor_class.remote(open_data, verbose, endpoint, is_local, limits)
            self._locators.append(_ActorLocator(f"Ray actor {number}", actor))

    def loader(self, **arguments: Any) -> RemoteLoader:
        """Return a RemoteLoader with these keywords. It follows a server that Ray moves."""
        locators: Any = self._open_locators()
        return RemoteLoader(locators, **{**self._loader_defaults, **arguments})

    def addresses(self, timeout: float = 60.0) -> list[str]:
        """Wait for every server, and return where each is now. A restart may move it."""
        try:
            return [locator.locate(Credentials(), timeout)[0] for locator in self._open_locators()]
        except UnavailableError as error:
            raise DataError(f"A server is not up after {timeout:g} s: {error}.") from None

    def close(self) -> None:
        """End the actors for good."""
        locators, self._locators = self._locators, []
        if self._ray.is_initialized():
            for locator in locators:
                self._ray.kill(locator.actor)

    def __enter__(self) -> RayPool:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def _open_locators(self) -> list[_ActorLocator]:
        if not self._locators:
            raise DataError("The pool has been closed.")
        return self._locators


@dataclass(frozen=True)
class _ServerAccess:
    address: str
    token: Token
    tls_roots: bytes | None  # None leaves them to the client.


class _ServerActor:
    """Runs one Server in a process that Ray starts."""

    def __init__(
        self,
        open_data: Callable[[], ServedData],
        verbose: bool,
        endpoint: Endpoint,
        is_local: bool,
        limits: ServerLimits,
    ) -> None:
        self._open_data, self._verbose = open_data, verbose
        self._endpoint, self._is_local, self._limits = endpoint, is_local, limits
        self._server: Any = None
        self._tls_roots: bytes | None = None  # Its certificate, if it has made that itself.
        self.access_or_problem()

    def access_or_problem(self) -> _ServerAccess | str:
        """Say how to reach the server, or why it is not up, which Ray would bury in a traceback.

        Each call tries again, since a busy port or a missing mount may pass.
        """
        try:
            self._server = self._server or self._started_server()
        except (DataError, MissingExtraError) as error:
            return str(error)
        return _ServerAccess(self._server.address, self._server.token, self._tls_roots)

    def _started_server(self) -> Any:
        from yolo_data.service.server import Server

        endpoint = self._endpoint
        if not self._is_local:
            host = import_extra("ray.util", "ray").get_node_ip_address()
            token, certificate = endpoint.token or Token.new(), endpoint.certificate
            if not certificate and not endpoint.no_tls:
                certificate = _self_signed_certificate(host)
                self._tls_roots = certificate.chain
            endpoint = replace(endpoint, host=host, token=token, certificate=certificate)
        with verbosity(self._verbose):
            return Server(self._open_data(), endpoint, self._limits)


@dataclass(frozen=True)
class _ActorLocator(Locator):
    """Asks an actor where its server listens now."""

    actor: Any
    has_served: threading.Event = field(default_factory=threading.Event)

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self.name, self.actor)  # An event cannot be copied.

    def locate(self, credentials: Credentials, seconds: float) -> tuple[str, Credentials]:
        ray = import_extra("ray", "ray")
        if not ray.is_initialized():  # A call would start a new cluster.
            raise DataError("Ray has been shut down, and the pool with it.")
        try:
            answer = ray.get(self.actor.access_or_problem.remote(), timeout=seconds)
        except ray.exceptions.GetTimeoutError:
            raise UnavailableError("it is starting, or waits for free CPUs or GPUs") from None
        except ray.exceptions.RayError as error:
            reason = " ".join(redacted(str(error)).split())[-300:].rstrip(".")
            if _is_final(error, ray.exceptions):
                raise DataError(
                    f"{self.name} has ended, and Ray will not restart it ({reason}). "
                    "Check that every node has yolo_data installed, and start a new pool."
                ) from None
            raise UnavailableError(reason) from None
        if isinstance(answer, str):
            if self.has_served.is_set():  # Its settings have worked before, so this may pass.
                raise UnavailableError(answer)
            raise DataError(f"{self.name} cannot serve. {answer}")
        self.has_served.set()
        tls_roots = answer.tls_roots or credentials.tls_roots
        return answer.address, replace(credentials, token=answer.token, tls_roots=tls_roots)


def _is_final(error: Exception, exceptions: Any) -> bool:
    """A call waits through every restart, so it reports a death only if none will follow.

    Ray 2.10 raises RayActorError itself. Later ones raise its subclass ActorDiedError, and have
    another subclass for an outage that may pass.
    """
    is_gone = isinstance(error, (exceptions.RayActorError, exceptions.ActorUnschedulableError))
    return is_gone and not isinstance(error, getattr(exceptions, "ActorUnavailableError", ()))


def _on_this_node(ray: Any) -> Any:
    """Return a strategy that keeps actors here, even if the cluster grows."""
    strategies = import_extra("ray.util.scheduling_strategies", "ray")
    return strategies.NodeAffinitySchedulingStrategy(ray.get_runtime_context().get_node_id(), False)


def _absolute(data: Data) -> Data:
    """Make paths absolute, since an actor has another working folder."""
    if isinstance(data, Index):
        return data
    return [path if is_url(path) else os.path.abspath(path) for path in paths_in(data)]


def _self_signed_certificate(host: str) -> Certificate:
    """Make a certificate for one start of a server. Clients must be given its `chain` to trust."""
    x509 = import_extra("cryptography.x509", "ray")
    hashes, serialization, curves = (
        import_extra(f"cryptography.hazmat.primitives.{name}", "ray")
        for name in ("hashes", "serialization", "asymmetric.ec")
    )
    try:
        host_name = x509.IPAddress(ipaddress.ip_address(host))
    except ValueError:
        host_name = x509.DNSName(host)
    key = curves.generate_private_key(curves.SECP256R1())
    name = x509.Name([x509.NameAttribute(x509.NameOID.COMMON_NAME, "yolo_data")])
    now = datetime.datetime.now(datetime.timezone.utc)
    certificate = (
        x509.CertificateBuilder()
        .subject_name(name)
        .issuer_name(name)
        .public_key(key.public_key())
        .serial_number(x509.random_serial_number())
        .not_valid_before(now - _CLOCK_SKEW)
        .not_valid_after(now + _LIFETIME)
        .add_extension(x509.SubjectAlternativeName([host_name]), critical=False)
        .sign(key, hashes.SHA256())
    )
    pem = serialization.Encoding.PEM
    private_key = key.private_bytes(
        pem, serialization.PrivateFormat.PKCS8, serialization.NoEncryption()
    )
    return Certificate(certificate.public_bytes(pem), private_key)
