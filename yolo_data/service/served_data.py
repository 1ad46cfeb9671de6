"""What a server has to offer: one index and one set of pixel caches for each split."""

from __future__ import annotations

from dataclasses import replace
from functools import partial

import torch

from yolo_data.batch.spec import BatchSpec
from yolo_data.config import Config, Settings, loader_settings
from yolo_data.devices.choice import chosen_device, why_no_kernel
from yolo_data.engine.assembly import assemble, with_share_and_seed
from yolo_data.engine.identity import identity_of
from yolo_data.engine.stages import Stages
from yolo_data.errors import DataError, StorageError, warn
from yolo_data.index import summarise
from yolo_data.order.share import EpochShare
from yolo_data.plan.settling import settled
from yolo_data.reading import Data, check_val_mode, open_for_mode
from yolo_data.reading.discovery.splits import MissingSplitError
from yolo_data.service.file_digest import digest_of_files
from yolo_data.service.protocol import Description, SampleOptions
from yolo_data.support.arguments import checked_mode
from yolo_data.support.log import inform
from yolo_data.support.parallel import thread_count


class ServedData:
    def __init__(
        self, data: Data, cfg: Config | None, device: str | torch.device, threads: int | None
    ) -> None:
        self.device = _drawing_device(chosen_device(device))
        self.settings = loader_settings(cfg)
        self.threads = thread_count(threads, self.settings.system.num_workers)  # For each client.
        self._stages: dict[str, Stages] = {}
        self._settled: dict[str, Settings] = {}
        self.file_digests: dict[str, str] = {}
        self._refusals: dict[str, DataError] = {}
        for mode in ("train", "test"):
            try:
                self._stages[mode] = self._opened(data, mode)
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
            raise next(iter((faults or self._refusals).values()))
        for mode, fault in faults.items():
            warn(f"Mode {mode!r} is not served. {fault}")
        if "test" in self._refusals:
            self._refusals["val"] = self._refusals["test"]
        else:
            try:
                check_val_mode(self._stages["test"].index, data, "val")
            except DataError as error:
                self._refusals["val"] = error

    @property
    def modes(self) -> list[str]:
        return list(self._stages)

    def describe(self, options: SampleOptions) -> Description:
        stages = self.stages_for(options)
        settings, is_training = self._settled[checked_mode(options.mode)], options.mode == "train"
        spec_for = partial(BatchSpec.from_settings, settings, is_training, stages.share.batch_size)
        specs = {kind: spec_for(kind != "cpu", stages.index) for kind in ("cpu", "cuda")}
        description = Description.of(specs, identity_of(stages), stages.index)
        return replace(description, files=self.file_digests[checked_mode(options.mode)])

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

    def _opened(self, data: Data, mode: str) -> Stages:
        is_training = mode == "train"
        index = open_for_mode(data, self.settings, is_training)
        settings = self._settled[mode] = settled(self.settings, index, data, is_training)
        self.file_digests[mode] = digest_of_files(index, settings.dataset.storage_timeout)
        share = EpochShare(len(index), 1)
        place = (share, 0, self.device, self.threads)
        stages = assemble(index, settings, is_training, *place, is_for_clients=True)
        summary = summarise(index, settings.dataset.train if is_training else None)
        inform(f"{mode} mode: {stages.caches.added_to(summary)}")
        return stages


def _drawing_device(device: torch.device) -> torch.device:
    """Batches leave from the host's memory, so a GPU that cannot draw them is of no use."""
    fallback = None if device.type == "cpu" else why_no_kernel(device)
    if fallback is None:
        return device
    warn(fallback.explained("Batches are drawn on the CPU"))
    return torch.device("cpu")
