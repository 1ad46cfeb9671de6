"""What a server has to offer: one index and one set of pixel caches for each split."""

from __future__ import annotations

import hashlib
from functools import partial

import numpy as np
import torch

from yolo_data.batch.spec import BatchSpec
from yolo_data.config import Config, Settings, loader_settings
from yolo_data.devices.choice import chosen_device, why_no_kernel
from yolo_data.engine.assembly import Assembly, with_share_and_seed
from yolo_data.engine.identity import identity_of
from yolo_data.engine.stages import Stages
from yolo_data.errors import DataError, StorageError, warn
from yolo_data.index import Index, summarise
from yolo_data.index.image_bytes import ImageBytes
from yolo_data.order.share import EpochShare
from yolo_data.plan.settling import settled
from yolo_data.reading import Data, check_val_mode, open_for_mode
from yolo_data.reading.discovery.splits import MissingSplitError
from yolo_data.service.protocol import Description, SampleOptions, spec_as_json
from yolo_data.storage.containers import RowGroup
from yolo_data.storage.files import watching
from yolo_data.support.arguments import checked_mode
from yolo_data.support.fingerprint import evenly_spaced, fingerprint_of
from yolo_data.support.log import inform
from yolo_data.support.parallel import map_with_progress, thread_count

_PROBED_IMAGES = 64
_PROBED_BYTES = 2**19  # Of each probed image, from its middle.


class ServedData:
    """Opens the splits of train mode and test mode, and shares their stages among clients."""

    def __init__(
        self, data: Data, cfg: Config | None, device: str | torch.device, threads: int | None
    ) -> None:
        self.device = _rendering_device(chosen_device(device))
        self.settings = loader_settings(cfg)
        self.threads = thread_count(threads, self.settings.system.num_workers)  # For each client.
        self._stages: dict[str, Stages] = {}
        self._settled: dict[str, Settings] = {}
        self.file_digests: dict[str, str] = {}
        self._refusals: dict[str, DataError] = {}
        self._open_modes(data)

    @property
    def modes(self) -> list[str]:
        return list(self._stages)

    def describe(self, options: SampleOptions) -> Description:
        stages = self.stages_for(options)
        mode = checked_mode(options.mode)
        spec_for = partial(
            BatchSpec.from_settings,
            self._settled[mode],
            mode == "train",
            stages.share.batch_size,
            index=stages.index,
        )
        return Description(
            identity=identity_of(stages),
            image_count=len(stages.index),
            names=list(stages.index.names),
            files=self.file_digests[mode],
            spec=spec_as_json(spec_for(for_accelerator=False)),
            cuda_image_dtype=spec_for(for_accelerator=True).images.numpy_dtype.name,
        )

    def share(self, options: SampleOptions) -> EpochShare:
        batch_size = options.batch_size or self.settings.model.micro_batch_size
        image_count = len(self._stages_of(options.mode).index)
        return EpochShare(image_count, batch_size, options.rank, options.world_size)

    def stages_for(self, options: SampleOptions) -> Stages:
        stages = self._stages_of(options.mode)
        return with_share_and_seed(stages, self.share(options), options.seed)

    def stage_seconds(self) -> dict[str, dict[str, float]]:
        return {mode: dict(stages.clock.seconds) for mode, stages in self._stages.items()}

    def free_memory(self) -> None:
        for stages in self._stages.values():
            stages.free_memory()

    def _stages_of(self, mode: str) -> Stages:
        if mode in self._refusals:
            raise DataError(f"Mode {mode!r} is not served. {self._refusals[mode]}")
        return self._stages[checked_mode(mode)]

    def _open_modes(self, data: Data) -> None:
        """Open what can be opened, and keep the reason for each mode that cannot."""
        for mode in ("train", "test"):
            try:
                self._stages[mode] = self._open_mode(data, mode)
            except StorageError:
                raise
            except DataError as error:
                self._refusals[mode] = error
        faults = {
            mode: error
            for mode, error in self._refusals.items()
            if not isinstance(error, MissingSplitError)
        }
        if not self._stages:
            errors = faults or self._refusals
            raise next(iter(errors.values()))
        for mode, fault in faults.items():
            warn(f"Mode {mode!r} is not served. {fault}")
        if "test" in self._refusals:
            self._refusals["val"] = self._refusals["test"]
        else:
            try:
                check_val_mode(self._stages["test"].index, data, "val")
            except DataError as error:
                self._refusals["val"] = error

    def _open_mode(self, data: Data, mode: str) -> Stages:
        is_training = mode == "train"
        index = open_for_mode(data, self.settings, is_training)
        settings = self._settled[mode] = settled(self.settings, index, data, is_training)
        self.file_digests[mode] = digest_of_files(index, settings.dataset.storage_timeout)
        share = EpochShare(len(index), 1)  # Each client replaces the share and the seed.
        assembly = Assembly(index, settings, is_training, self.threads, is_for_clients=True)
        stages = assembly.stages(share, 0, self.device)
        summary = summarise(index, settings.dataset.train if is_training else None)
        inform(f"{mode} mode: {stages.caches.added_to(summary)}")
        return stages


def _rendering_device(device: torch.device) -> torch.device:
    """Batches leave from the host's memory, so a GPU that cannot render them is of no use."""
    fallback = None if device.type == "cpu" else why_no_kernel(device)
    if fallback is None:
        return device
    warn(fallback.explained("Batches are drawn on the CPU"))
    return torch.device("cpu")


def digest_of_files(index: Index, storage_timeout: float) -> str:
    """Return a digest of a dataset's image files that every true copy shares, wherever it lies.

    It covers the length and the start of every file, which the scan has read, and more of a few.
    Those few tell apart uncompressed images whose first rows agree, and also datasets from
    `from_records` whose images no scan has read.
    """
    index = index.whole

    def probe(image_id: int) -> bytes:
        container = images.container_of(image_id)
        if isinstance(container, RowGroup):  # One image would cost its whole group.
            return b""
        try:
            if container is None:
                start = _start_of_probe(index.spans.item(image_id, 2))
                content = storage.read(index.path(image_id), start, _PROBED_BYTES)
            else:
                content = images.read(image_id)
                content = content[_start_of_probe(len(content)) :][:_PROBED_BYTES]
        except OSError:  # It is reported when a batch needs it.
            return b""
        return hashlib.sha256(content).digest()

    with watching(storage_timeout) as storage:
        images = ImageBytes(index, storage)
        probed = evenly_spaced(range(len(index)), _PROBED_IMAGES)
        probes = b"".join(map_with_progress(probe, probed, "Comparing"))
    return fingerprint_of(index.content_keys, np.frombuffer(probes, np.uint8))


def _start_of_probe(length: int) -> int:
    return max(length - _PROBED_BYTES, 0) // 2
