"""The RemoteLoader: a Loader whose batches are made by servers."""

from __future__ import annotations

import copy
import os
import sys
import weakref
from typing import Any, Callable, Generator, Iterable

import torch

from yolo_data.arguments import chosen_shard, whole_number
from yolo_data.batch import Batch
from yolo_data.engine.incidents import Incidents
from yolo_data.epochs import EpochLoader
from yolo_data.errors import DataError
from yolo_data.extras import import_extra
from yolo_data.plan import EpochShare
from yolo_data.service.access import Credentials, checked_address
from yolo_data.service.fetcher import Fetcher
from yolo_data.service.fleet import Fleet, Locator
from yolo_data.service.protocol import Order, positive_number
from yolo_data.service.receiver import Receiver, receiving_device
from yolo_data.textfiles import StrPath
from yolo_data.wording import counted

_GB = 1e9
_LONGEST_TIMEOUT = 1e6


class RemoteLoader(EpochLoader[Batch]):
    """Gives the batches of a Loader, made by one or more `yolo-data serve` processes.

    Args:
        addresses: One address or several, such as `"grpc://127.0.0.1:8815"`. TLS is `grpc+tls://`.
        mode, seed, rank, world_size, transform: As for a Loader.
        batch_size: The default is the servers' `model.micro_batch_size`.
        device: Where the batches are copied to. `"auto"` is the current GPU if there is one.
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
    ) -> None:
        import_extra("pyarrow.flight", "service")
        super().__init__(mode == "train", transform)
        if batch_size is not None:
            batch_size = whole_number("batch_size", batch_size, 1)
        shard = chosen_shard(rank, world_size, mode == "train")
        order = Order(mode, batch_size, whole_number("seed", seed, 0), *shard)
        device = receiving_device(device)
        timeout = min(positive_number("timeout", timeout), _LONGEST_TIMEOUT)
        self._buffer_bytes = int(min(positive_number("buffer_gb", buffer_gb) * _GB, sys.maxsize))
        credentials = Credentials.read(token_file, tls_roots)

        self._fleet = Fleet(_locators(addresses), credentials, order, timeout)
        self._description = description = self._fleet.agreed_description()
        if order.rank == 0:
            contents = {"image": description.image_count, "class": len(description.names)}
            counts = ", ".join(counted(count, noun) for noun, count in contents.items())
            print(f"yolo_data: {counts}, from {', '.join(self._fleet.names)}.", file=sys.stderr)
        self._share = EpochShare(description.image_count, description.image_shape[0], *shard)
        self._receiver = Receiver(description, device)
        self._incidents = Incidents(self._receiver.files, description.max_bbox)
        self._idle: Fetcher | None = None  # Already at work on the epoch after the last pass.
        self._fetchers: set[Fetcher] = set()
        self._process_id = os.getpid()
        self._finalizer = weakref.finalize(self, _shut_down, self._fetchers, self._process_id)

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
        self._check_usable()
        fetcher = self._fetcher_at(epoch, step)
        try:
            for _ in range(step + 1, len(self)):
                yield self._take(fetcher)
            batch = self._take(fetcher)
        except BaseException:  # Also `break`, which closes the generator.
            self._stop(fetcher)
            raise
        self._stop(self._idle)
        self._idle = fetcher
        yield batch

    def _run(self) -> dict[str, Any]:
        return copy.deepcopy(self._description.run)

    def _check_usable(self) -> None:
        if not self._finalizer.alive:
            raise DataError("The loader has been closed.")
        if self._process_id != os.getpid():
            raise DataError("gRPC does not survive a fork. Start the process by 'spawn' instead.")

    def _take(self, fetcher: Fetcher) -> Batch:
        self._check_usable()
        delivery = fetcher.take()
        self._incidents.report(delivery)
        return delivery.batch

    def _fetcher_at(self, epoch: int, step: int) -> Fetcher:
        idle, self._idle = self._idle, None
        if idle and idle.position == (epoch, step):
            return idle
        self._stop(idle)
        fetcher = Fetcher(
            self._fleet, self._receiver, self._share, (epoch, step), self._buffer_bytes
        )
        self._fetchers.add(fetcher)
        fetcher.start()
        return fetcher

    def _stop(self, fetcher: Fetcher | None) -> None:
        if fetcher and self._process_id == os.getpid():
            fetcher.stop()
            self._fetchers.discard(fetcher)


def _locators(addresses: Any) -> list[Locator]:
    is_one = isinstance(addresses, (str, bytes)) or not isinstance(addresses, Iterable)
    listed = [addresses] if is_one else list(addresses)
    if not listed:
        raise DataError("addresses must name at least one server.")
    return [
        each if isinstance(each, Locator) else Locator(checked_address(each)) for each in listed
    ]


def _shut_down(fetchers: set[Fetcher], process_id: int) -> None:
    if process_id == os.getpid():
        for fetcher in list(fetchers):
            fetcher.stop()
