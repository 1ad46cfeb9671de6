"""The RemoteLoader: a Loader whose batches are made by servers."""

from __future__ import annotations

import copy
import sys
import weakref
from functools import partial
from typing import Any, Callable, Generator, Iterable

import torch

from yolo_data.batch import Batch
from yolo_data.config import TrainSettings
from yolo_data.devices.choice import chosen_device
from yolo_data.engine.incidents import Incidents
from yolo_data.engine.lookahead import Lookahead
from yolo_data.errors import DataError
from yolo_data.order.epochs import EpochLoader
from yolo_data.order.share import EpochShare, chosen_shard
from yolo_data.service.access import Credentials, checked_address
from yolo_data.service.fetcher import Fetcher
from yolo_data.service.protocol import SampleOptions
from yolo_data.service.receiver import Receiver
from yolo_data.service.server_group import Locator, ServerGroup
from yolo_data.storage.textfiles import StrPath
from yolo_data.support.arguments import checked_mode, positive_number, whole_number
from yolo_data.support.extras import import_extra
from yolo_data.support.log import inform
from yolo_data.support.wording import counted

_GB = 1e9
_LONGEST_TIMEOUT = 1e6


class RemoteLoader(EpochLoader[Batch]):
    """Gives the batches of a Loader, made by one or more `yolo-data serve` processes.

    Args:
        addresses: One address or several, such as `"grpc://127.0.0.1:8815"`. TLS is `grpc+tls://`.
        mode, seed, rank, world_size, transform, verbose: As for a Loader.
        batch_size: The default is the servers' `model.micro_batch_size`.
        device: Where the batches are copied to. `"auto"` is the current CUDA device, if any.
        timeout: Seconds to wait for a first answer, and then for each batch. A server that
            spends a third of it on one call loses its work to the others.
        buffer_gb: The most memory for batches that arrive ahead of their turn.
        token_file: Holds the servers' token. The default is the variable `YOLO_DATA_TOKEN`.
        tls_roots: A PEM file of the certificates to trust.

    Raises:
        DataError: For bad input, a refusal, servers that differ, or no batch within `timeout`.
    """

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
        timeout: float = 60.0,
        buffer_gb: float = 2.0,
        token_file: StrPath | None = None,
        tls_roots: StrPath | None = None,
        verbose: bool = True,
    ) -> None:
        import_extra("pyarrow.flight", "service")
        mode = checked_mode(mode)
        super().__init__(mode == "train", transform)
        if batch_size is not None:
            batch_size = whole_number("batch_size", batch_size, 1)
        shard = chosen_shard(rank, world_size, mode == "train")
        options = SampleOptions(mode, batch_size, whole_number("seed", seed, 0), *shard)
        device = chosen_device(device)
        timeout = min(positive_number("timeout", timeout), _LONGEST_TIMEOUT)
        buffer_bytes = int(min(positive_number("buffer_gb", buffer_gb) * _GB, sys.maxsize))
        credentials = Credentials.read(token_file, tls_roots)

        self._servers = ServerGroup(_locators(addresses), credentials, options, timeout)
        self._description = description = self._servers.agreed_description()
        if verbose and options.rank == 0:
            contents = {"image": description.image_count, "class": len(description.names)}
            counts = ", ".join(counted(count, noun) for noun, count in contents.items())
            inform(f"{counts}, from {self._servers.summary}.")
        self._receiver = Receiver(description, device)
        self._share = EpochShare(description.image_count, self._receiver.spec.batch_size, *shard)
        self._incidents = Incidents(self._receiver.files, description.max_bbox)
        block_size = description.run.get("block_size", TrainSettings.block_size)
        fetcher_at = partial(
            Fetcher, self._servers, self._receiver, self._share, block_size, buffer_bytes
        )
        self._lookahead = Lookahead(fetcher_at, len(self), self._incidents)
        self._finalizer = weakref.finalize(self, self._lookahead.close)

    @property
    def names(self) -> tuple[str, ...]:
        """The dataset's class names."""
        return tuple(self._description.names)

    @property
    def device(self) -> torch.device:
        return self._receiver.lane.device

    @property
    def batch_size(self) -> int:
        return self._share.batch_size

    @property
    def boxes_cut(self) -> int:
        """How many boxes, in the batches handed out, did not fit `dataset.max_bbox_per_scale`."""
        return self._incidents.boxes_cut

    def __len__(self) -> int:
        """The number of batches in a whole epoch, which is the same on every rank."""
        return self._share.steps

    def close(self) -> None:
        """Stop fetching, and free memory here and on the servers. Batches stay valid."""
        self._finalizer()

    def _batches(self, epoch: int, step: int) -> Generator[Batch, None, None]:
        return self._lookahead.batches(epoch, step)

    def _run(self) -> dict[str, Any]:
        return copy.deepcopy(self._description.run)


def _locators(addresses: Any) -> list[Locator]:
    is_one = isinstance(addresses, (str, bytes)) or not isinstance(addresses, Iterable)
    listed = [addresses] if is_one else list(addresses)
    if not listed:
        raise DataError("addresses must name at least one server.")
    return [
        each if isinstance(each, Locator) else Locator(checked_address(each)) for each in listed
    ]
