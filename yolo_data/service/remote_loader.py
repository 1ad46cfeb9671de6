"""The RemoteLoader: a Loader whose batches are made by servers."""

from __future__ import annotations

import copy
import os
import sys
import weakref
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, Callable, Generator, Iterable

import torch

from yolo_data.batch import Batch
from yolo_data.config import TrainSettings
from yolo_data.devices.choice import chosen_device
from yolo_data.engine.prefetching_loader import CopyableLoader, Lookahead, Unchanging
from yolo_data.engine.problems import ProblemReporter
from yolo_data.errors import DataError
from yolo_data.order.ranks import Order, Ranks
from yolo_data.order.share import EpochShare, Position
from yolo_data.service.access import Credentials, Token, checked_address
from yolo_data.service.fetcher import Fetcher
from yolo_data.service.protocol import SampleOptions
from yolo_data.service.receiver import Receiver
from yolo_data.service.server_group import Locator, ServerGroup
from yolo_data.storage.textfiles import StrPath
from yolo_data.support.arguments import checked_mode, positive_number, whole_number
from yolo_data.support.imports import import_extra
from yolo_data.support.log import inform
from yolo_data.support.wording import counted

_GB = 1e9
_LONGEST_TIMEOUT = 1e6


@dataclass(frozen=True)
class _Access:
    """Credentials, and where their token came from. A pickle holds the place, not the token."""

    credentials: Credentials
    token_file: str | None  # An absolute path. None stands for the environment.

    @classmethod
    def read(cls, token_file: StrPath | None, tls_roots: StrPath | None, no_tls: bool) -> _Access:
        credentials = Credentials.read(token_file, tls_roots, no_tls)
        path = None if token_file is None else os.path.abspath(os.path.expanduser(token_file))
        return cls(credentials, path)

    def __reduce__(self) -> tuple[Any, ...]:
        credentials = self.credentials
        return _access_with_token, (self.token_file, credentials.tls_roots, credentials.no_tls)


def _access_with_token(token_file: str | None, tls_roots: bytes | None, no_tls: bool) -> _Access:
    return _Access(Credentials(Token.find(token_file), tls_roots, no_tls), token_file)


@dataclass(frozen=True, eq=False)
class _Arguments(Unchanging):
    """A remote loader's arguments, once they have been checked."""

    locators: list[Locator]
    access: _Access
    options: SampleOptions
    device: torch.device
    timeout: float  # In seconds.
    buffer_bytes: int


class RemoteLoader(CopyableLoader[Batch]):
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
            token that your own server on loopback has made is found without either.
        tls_roots: A PEM file of the certificates to trust.
        no_tls: Allow `grpc://` to other hosts. The token and the images then travel in the clear.

    Raises:
        DataError: For bad input, a refusal, servers that differ, or no batch within `timeout`.
    """

    _WORKING_PARTS = ("_servers", "_receiver", "_problems", "_lookahead", "_finalizer")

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
        checked_mode(mode)  # "val" is sent as it is, since only a server knows if it has a val.
        super().__init__(mode == "train", transform)
        if batch_size is not None:
            batch_size = whole_number("batch_size", batch_size, 1)
        self._ranks = ranks = Ranks.find(rank, world_size, mode == "train")
        seed = whole_number("seed", seed, 0)
        options = SampleOptions(mode, batch_size, seed, ranks.rank, ranks.world_size)
        self._asked_device = device
        device = chosen_device(device)
        timeout = min(positive_number("timeout", timeout), _LONGEST_TIMEOUT)
        buffer_bytes = int(min(positive_number("buffer_gb", buffer_gb) * _GB, sys.maxsize))
        access = _Access.read(token_file, tls_roots, no_tls)
        self._loader_arguments = _Arguments(
            _locators(addresses), access, options, device, timeout, buffer_bytes
        )

        self._servers = self._new_server_group()
        self._description = description = self._servers.agreed_description()
        if verbose and options.rank == 0:
            contents = {"image": description.image_count, "class": len(description.names)}
            counts = ", ".join(counted(count, noun) for noun, count in contents.items())
            inform(f"{counts}, from {self._servers.summary}.")
        self._make_working_parts()

    @property
    def names(self) -> tuple[str, ...]:
        """The dataset's class names."""
        return tuple(self._description.names)

    @property
    def device(self) -> torch.device:
        return self._receiver.backend.device

    @property
    def batch_size(self) -> int:
        return self._share.batch_size

    @property
    def boxes_cut(self) -> int:
        """How many boxes, in the batches handed out, did not fit `dataset.max_bbox_per_scale`."""
        return self._problems.boxes_cut

    def close(self) -> None:
        """Stop fetching, and free memory here and on the servers. Batches stay valid."""
        self._finalizer()

    @property
    def _epoch_share(self) -> EpochShare:
        return self._share

    def _about(self) -> str:
        return f": {self._loader_arguments.options.mode} mode, from {self._servers.summary}"

    def _batches(self, start: Position) -> Generator[Batch, None, None]:
        return self._lookahead.batches(start)

    def _epoch_order(self) -> Order:
        options, description = self._loader_arguments.options, self._description
        seed = options.seed if options.mode == "train" else None
        fingerprint = description.run["dataset"]
        return Order("the served data", description.image_count, fingerprint, self.batch_size, seed)

    def _take_ranks(self, ranks: Ranks) -> bool:
        given = self._loader_arguments
        options = replace(given.options, rank=ranks.rank, world_size=ranks.world_size)
        device = chosen_device(self._asked_device) if given.device.type == "cuda" else given.device
        share = replace(self._share, rank=ranks.rank, world_size=ranks.world_size)
        if not self._finalizer.alive or (share, device) == (self._share, self.device):
            return False
        self._servers.check_process()
        close_old_parts = self._finalizer
        self._loader_arguments = replace(given, options=options, device=device)
        run = {**self._description.run, "world_size": ranks.world_size}
        self._description = replace(self._description, run=run)
        self._remake_working_parts(self.boxes_cut)
        close_old_parts()
        return True

    def _run(self) -> dict[str, Any]:
        return copy.deepcopy(self._description.run)

    def _new_server_group(self) -> ServerGroup:
        given = self._loader_arguments
        return ServerGroup(given.locators, given.access.credentials, given.options, given.timeout)

    def _make_working_parts(self) -> None:
        given, description = self._loader_arguments, self._description
        self._receiver = Receiver(description, given.device)
        shard = given.options.rank, given.options.world_size
        self._share = EpochShare(description.image_count, self._receiver.spec.batch_size, *shard)
        self._problems = ProblemReporter(
            self._receiver.files, description.max_bbox, description.image_count
        )
        block_size = description.run.get("block_size", TrainSettings.block_size)
        fetcher_at = partial(
            Fetcher, self._servers, self._receiver, self._share, block_size, given.buffer_bytes
        )
        self._lookahead = Lookahead(fetcher_at, self._share.steps, self._problems)
        self._finalizer = weakref.finalize(self, self._lookahead.close)

    def _remake_working_parts(self, boxes_cut: int) -> None:
        chosen_device(self._loader_arguments.device)  # A pickle may be loaded on another host.
        self._servers = self._new_server_group()
        if differences := self._description.differences(self._servers.agreed_description()):
            raise DataError(
                "The servers no longer serve the batches that they did when the loader was made: "
                f"{'; '.join(differences)}. Make a new RemoteLoader."
            )
        self._make_working_parts()
        self._problems.boxes_cut = boxes_cut


def _locators(addresses: Any) -> list[Locator]:
    is_one = isinstance(addresses, (str, bytes)) or not isinstance(addresses, Iterable)
    listed = [addresses] if is_one else list(addresses)
    if not listed:
        raise DataError("addresses must name at least one server.")
    return [
        each if isinstance(each, Locator) else Locator(checked_address(each)) for each in listed
    ]
