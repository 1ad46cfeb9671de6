"""The RemoteLoader: a Loader whose batches are made by servers."""

from __future__ import annotations

import copy
import sys
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, Callable, Iterable

import torch

from yolo_data.batch import Batch
from yolo_data.config import TrainSettings
from yolo_data.engine.prefetching_loader import Lookahead, PrefetchingLoader, SharedByCopies
from yolo_data.engine.problems import ProblemReporter
from yolo_data.errors import DataError
from yolo_data.order.ranks import Ranks
from yolo_data.order.share import EpochShare
from yolo_data.order.state import Identity
from yolo_data.service.access import Credentials, checked_address
from yolo_data.service.connection import Locator, ServerGroup
from yolo_data.service.fetcher import Fetcher, Receiver
from yolo_data.service.protocol import SampleOptions
from yolo_data.storage.paths import StrPath
from yolo_data.support.arguments import checked_mode, positive_number, whole_number
from yolo_data.support.imports import import_extra
from yolo_data.support.log import inform
from yolo_data.support.wording import counted

_GB = 1e9
_MAX_TIMEOUT_SECONDS = 1e6


@dataclass(frozen=True, eq=False)
class _Arguments(SharedByCopies):
    """A remote loader's arguments, once they have been checked."""

    locators: list[Locator]
    credentials: Credentials
    options: SampleOptions  # With the rank and the world size that the loader first had.
    timeout: float  # In seconds.
    buffer_bytes: int


class RemoteLoader(PrefetchingLoader):
    """Gives the batches of a Loader, made by one or more `yolo-data serve` processes.

    Args:
        addresses: One address or several, such as `"grpc://127.0.0.1:8815"`. TLS is `grpc+tls://`.
        mode, seed, rank, world_size, transform, verbose: As for a Loader.
        batch_size: The default is the servers' `model.micro_batch_size`.
        device: Where the batches are copied to. `"auto"` is the current CUDA device, if any.
        timeout: Seconds to wait for a first answer, and then for each batch. A server that
            spends a third of it on one call loses its work to the others.
        buffer_gb: The most memory, on `device`, for batches that arrive ahead of their turn.
        token_file: Holds the servers' token. The default is the variable `YOLO_DATA_TOKEN`. A
            token made by a server that you started on loopback is found without either.
        tls_roots: A PEM file of the certificates to trust.
        no_tls: Allow `grpc://` to other hosts. The token and the images then travel in the clear.

    Raises:
        DataError: For bad input, a refusal, servers that differ, or no batch within `timeout`.
    """

    _NOT_COPIED = ("_servers",)

    def __init__(
        self,
        addresses: str | Iterable[str],
        *,
        mode: str = "train",
        batch_size: int | None = None,
        device: str | torch.device = "auto",
        seed: int = 0,
        rank: int | None = None,
        world_size: int | None = None,
        transform: Callable[[Batch], Any] | None = None,
        augment: None = None,
        timeout: float = 60.0,
        buffer_gb: float = 2.0,
        token_file: StrPath | None = None,
        tls_roots: StrPath | None = None,
        no_tls: bool = False,
        verbose: bool = True,
    ) -> None:
        if augment is not None:
            raise DataError(
                "RemoteLoader cannot take augment, since servers make its samples and run no code "
                "of a client's. Use transform, which takes each batch, or a Loader."
            )
        import_extra("pyarrow.flight", "service")
        is_training = checked_mode(mode) == "train"
        ranks = Ranks.find(rank, world_size, is_training)
        super().__init__(is_training, ranks, seed, transform, device)
        if batch_size is not None:
            batch_size = whole_number("batch_size", batch_size, 1)
        # The mode "val" is sent as it is, since only a server knows if it has that split.
        options = SampleOptions(mode, batch_size, self._seed, ranks.rank, ranks.world_size)
        timeout = min(positive_number("timeout", timeout), _MAX_TIMEOUT_SECONDS)
        buffer_bytes = int(min(positive_number("buffer_gb", buffer_gb) * _GB, sys.maxsize))
        credentials = Credentials.read(token_file, tls_roots, no_tls)
        self._loader_arguments = _Arguments(
            _locators(addresses), credentials, options, timeout, buffer_bytes
        )

        self._servers = self._new_server_group(options)
        self._description = description = self._servers.agreed_description()
        if verbose and options.rank == 0:
            images = counted(description.image_count, "image")
            classes = counted(len(description.names), "class")
            inform(f"{images}, {classes}, from {self._servers.summary}.")
        batch_size = description.spec_on(self.device).batch_size
        share = EpochShare(description.image_count, batch_size, ranks.rank, ranks.world_size)
        self._start_fetching(share, self.device)

    @property
    def names(self) -> tuple[str, ...]:
        """The dataset's class names."""
        return tuple(self._description.names)

    def _identity(self) -> Identity:
        return copy.deepcopy(self._description.identity)

    def _source_and_fingerprint(self) -> tuple[str, str]:
        return "the served data", self._description.identity["dataset"]

    def _repr_details(self) -> str:
        return f": {self._loader_arguments.options.mode} mode, from {self._servers.summary}"

    def _restart(self, share: EpochShare, device: torch.device) -> None:
        if hasattr(self, "_servers"):  # A copy has none yet.
            self._servers.check_process()
        options = self._loader_arguments.options
        servers = self._new_server_group(
            replace(options, rank=share.rank, world_size=share.world_size)
        )
        identity = {**self._description.identity, "world_size": share.world_size}
        description = replace(self._description, identity=identity)
        if differences := description.differences(servers.agreed_description()):
            raise DataError(
                "The servers no longer serve the batches that they did when the loader was made: "
                f"{'; '.join(differences)}. Make a new RemoteLoader."
            )
        self._servers, self._description = servers, description
        self._start_fetching(share, device)

    def _new_server_group(self, options: SampleOptions) -> ServerGroup:
        arguments = self._loader_arguments
        return ServerGroup(arguments.locators, arguments.credentials, options, arguments.timeout)

    def _start_fetching(self, share: EpochShare, device: torch.device) -> None:
        description, buffer_bytes = self._description, self._loader_arguments.buffer_bytes
        receiver = Receiver(description, device)
        block_size = description.identity.get("block_size", TrainSettings.block_size)
        new_fetcher = partial(Fetcher, self._servers, receiver, share, block_size, buffer_bytes)
        path_of = receiver.failed_paths.__getitem__
        problems = ProblemReporter(path_of, receiver.spec.max_bbox, description.image_count)
        self._start(Lookahead(new_fetcher, problems), share, device)


def _locators(addresses: Any) -> list[Locator]:
    is_one = isinstance(addresses, (str, bytes)) or not isinstance(addresses, Iterable)
    listed = [addresses] if is_one else list(addresses)
    if not listed:
        raise DataError("addresses must name at least one server.")
    return [
        each if isinstance(each, Locator) else Locator(checked_address(each)) for each in listed
    ]
