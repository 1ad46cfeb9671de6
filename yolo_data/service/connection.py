"""A client's calls to one server. Each has a deadline, so none can hang."""

from __future__ import annotations

import re
from contextlib import contextmanager, suppress
from dataclasses import replace
from typing import Any, Iterator

from yolo_data.errors import DataError
from yolo_data.service.access import (
    TOKEN_VARIABLE,
    Credentials,
    Endpoint,
    has_tls,
    host_and_port,
    listening_host,
)
from yolo_data.service.local_tokens import local_token
from yolo_data.service.protocol import (
    Description,
    Release,
    SampleOptions,
    Ticket,
    UnavailableError,
    decoded,
    encoded,
)
from yolo_data.storage.textfiles import parse_json
from yolo_data.support.imports import import_extra
from yolo_data.support.wording import printable

_GRPC_OPTIONS = [("grpc.enable_http_proxy", 0)]  # A proxy set for downloads is not for batches.
_RELEASE_SECONDS = 1.0


class Connection:
    """Its methods raise UnavailableError if another try may work, and DataError if none will."""

    def __init__(self, address: str, credentials: Credentials, seconds: float) -> None:
        credentials.check(address)
        self._arrow = import_extra("pyarrow", "service")
        self._flight = import_extra("pyarrow.flight", "service")
        self.address, self._seconds = address, seconds
        host, port = self._place = host_and_port(address)
        self._local_token = local_token(host, port)
        self._tokens = [token for token in (credentials.token, self._local_token) if token]
        if self._local_token and not has_tls(address):  # Only that very socket may see it.
            address = Endpoint(listening_host(host)).address(port)
        self.digest = ""  # Of what the server has described.
        self._reader: Any = None
        with self._calling():
            self._client = self._flight.FlightClient(
                address, tls_root_certs=credentials.tls_roots, generic_options=_GRPC_OPTIONS
            )

    def describe(self, options: SampleOptions) -> Description:
        reply = self.act("describe", encoded(options))
        try:
            description: Description = decoded(Description, reply, "server")
        except DataError as error:
            raise DataError(f"Cannot use {self.address}. {error}") from None
        health = parse_json(self.act("health").decode(errors="replace"), self.address)
        files = health.get("files", {}).get(description.run["mode"], "")
        description = replace(description, files=files)
        self.digest = description.digest
        return description

    def act(self, kind: str, body: bytes = b"", seconds: float | None = None) -> bytes:
        with self._calling():
            results = self._client.do_action((kind, body), self._options(seconds or self._seconds))
            return b"".join(result.body.to_pybytes() for result in results)

    @contextmanager
    def reply_to(self, ticket: Ticket) -> Iterator[Iterator[Any]]:
        """Give the reply's chunks, each with `data` and `app_metadata`."""
        request = self._flight.Ticket(encoded(ticket))
        with self._calling():
            self._reader = self._client.do_get(request, self._options(self._seconds))
            try:
                yield iter(self._reader)
            finally:
                self.interrupt()  # Or dropping the reader would wait for the rest of the reply.
                self._reader = None

    def interrupt(self) -> None:
        """End the reply that is being read. Any thread may call it."""
        reader = self._reader
        if reader is not None:
            reader.cancel()

    def release(self, client: str) -> None:
        with suppress(UnavailableError, DataError):  # Then the server lets it expire.
            self.act("release", encoded(Release(client)), _RELEASE_SECONDS)

    def close(self) -> None:
        self._client.close()

    def _options(self, seconds: float) -> Any:
        headers = [(b"authorization", token.header.encode()) for token in self._tokens]
        return self._flight.FlightCallOptions(timeout=seconds, headers=headers)

    @contextmanager
    def _calling(self) -> Iterator[None]:
        try:
            yield
        except self._flight.FlightUnauthenticatedError:
            if local_token(*self._place) != self._local_token:
                raise UnavailableError("it has restarted, with a new token") from None
            problem = "refused the token" if self._tokens else "needs a token"
            raise DataError(
                f"{self.address} {problem}. Set {TOKEN_VARIABLE} or token_file to the server's. "
                "A server that made its own token names the file as it starts."
            ) from None
        except self._flight.FlightTimedOutError:
            raise UnavailableError(f"it did not answer within {self._seconds:.3g} s") from None
        except (self._arrow.ArrowException, OSError) as error:
            given = getattr(error, "extra_info", b"").decode(errors="replace")
            if given and isinstance(error, self._flight.FlightServerError):
                raise DataError(f"{self.address} refused. {printable(given)}") from None
            reason = given or re.sub(r"^.*?with message: |\. gRPC client debug.*", "", str(error))
            raise UnavailableError(printable(reason)) from None
