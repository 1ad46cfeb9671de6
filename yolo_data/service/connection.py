"""A client's calls to one server. Each has a deadline, so none can hang."""

from __future__ import annotations

import re
from contextlib import contextmanager, suppress
from typing import Any, Iterator

from yolo_data.errors import DataError
from yolo_data.service.access import TOKEN_VARIABLE, Credentials
from yolo_data.service.protocol import (
    Description,
    Release,
    SampleOptions,
    Ticket,
    UnavailableError,
    decoded,
    encoded,
)
from yolo_data.support.extras import import_extra
from yolo_data.support.wording import printable

_GRPC_OPTIONS = [("grpc.enable_http_proxy", 0)]  # A proxy set for downloads is not for batches.
_RELEASE_SECONDS = 1.0


class Connection:
    """Its methods raise UnavailableError if another try may work, and DataError if none will."""

    def __init__(self, address: str, credentials: Credentials, seconds: float) -> None:
        if credentials.tls_roots and not address.startswith("grpc+tls://"):
            raise DataError(f"tls_roots is set, but {address} has no TLS. Use grpc+tls://.")
        self._arrow = import_extra("pyarrow", "service")
        self._flight = import_extra("pyarrow.flight", "service")
        self.address, self._token, self._seconds = address, credentials.token, seconds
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
        headers = [(b"authorization", self._token.header.encode())] if self._token else []
        return self._flight.FlightCallOptions(timeout=seconds, headers=headers)

    @contextmanager
    def _calling(self) -> Iterator[None]:
        try:
            yield
        except self._flight.FlightUnauthenticatedError:
            problem = "refused the token" if self._token else "needs a token"
            raise DataError(
                f"{self.address} {problem}. Set {TOKEN_VARIABLE} or token_file to the server's."
            ) from None
        except self._flight.FlightTimedOutError:
            raise UnavailableError(f"it did not answer within {self._seconds:.3g} s") from None
        except (self._arrow.ArrowException, OSError) as error:
            given = getattr(error, "extra_info", b"").decode(errors="replace")
            if given and isinstance(error, self._flight.FlightServerError):
                raise DataError(f"{self.address} refused. {printable(given)}") from None
            reason = given or re.sub(r"^.*?with message: |\. gRPC client debug.*", "", str(error))
            raise UnavailableError(printable(reason)) from None
