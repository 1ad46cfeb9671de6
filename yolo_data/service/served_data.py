"""What a server has to offer: one index and one set of pixel caches for each split."""

from __future__ import annotations

import sys

import torch
from yacs.config import CfgNode

from yolo_data.config.loading import loader_config
from yolo_data.devices.obstacles import kernel_obstacle
from yolo_data.engine.assembly import assemble, sibling
from yolo_data.engine.stages import Stages
from yolo_data.errors import DataError, warn
from yolo_data.index import open_for_mode, summarise
from yolo_data.index.layout.splits import MissingSplitError
from yolo_data.plan import EpochShare
from yolo_data.render import ImageFormat
from yolo_data.service.protocol import Description, SampleOptions
from yolo_data.support.arguments import chosen_device, thread_count
from yolo_data.support.textfiles import StrPath


class ServedData:
    def __init__(
        self, data: StrPath, cfg: CfgNode | None, device: str | torch.device, threads: int | None
    ) -> None:
        self.device = _drawing_device(chosen_device(device))
        self.cfg = loader_config(cfg)
        self.threads = thread_count(threads, self.cfg)  # For each client.
        self._drawing_cfg = self.cfg.clone()
        self._drawing_cfg.model.uint_io = True  # Clients make floats, which saves the network.
        self._stages: dict[str, Stages] = {}
        self._refusals: dict[str, DataError] = {}
        for mode in ("train", "test"):
            try:
                self._stages[mode] = self._opened(data, mode)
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

    @property
    def modes(self) -> list[str]:
        return list(self._stages)

    def describe(self, options: SampleOptions) -> Description:
        stages = self.stages_for(options)
        formats = {
            kind: ImageFormat.from_config(self.cfg, stages.share.batch_size, torch.device(kind))
            for kind in ("cpu", "cuda")
        }
        return Description(
            run=stages.run,
            image_count=len(stages.index),
            names=list(stages.index.names),
            image_shape=list(formats["cpu"].shape),
            max_bbox=stages.recipe.max_bbox,
            dtypes={kind: str(form.dtype).partition(".")[2] for kind, form in formats.items()},
        )

    def share(self, options: SampleOptions) -> EpochShare:
        batch_size = options.batch_size or self.cfg.model.micro_batch_size
        image_count = len(self._stages_of(options.mode).index)
        return EpochShare(image_count, batch_size, options.rank, options.world_size)

    def stages_for(self, options: SampleOptions) -> Stages:
        stages = self._stages_of(options.mode)
        return sibling(stages, self.share(options), options.seed)

    def stage_seconds(self) -> dict[str, dict[str, float]]:
        return {mode: dict(stages.clock.seconds) for mode, stages in self._stages.items()}

    def free_memory(self) -> None:
        for stages in self._stages.values():
            stages.free_memory()

    def _stages_of(self, mode: str) -> Stages:
        if mode in self._refusals:
            raise DataError(f"Mode {mode!r} is not served. {self._refusals[mode]}")
        return self._stages[mode]

    def _opened(self, data: StrPath, mode: str) -> Stages:
        index = open_for_mode(data, self.cfg, mode == "train")
        print(f"yolo_data: {mode} mode: {summarise(index)}", file=sys.stderr)
        share = EpochShare(len(index), 1)
        is_training = mode == "train"
        return assemble(index, self._drawing_cfg, is_training, share, 0, self.device, self.threads)


def _drawing_device(device: torch.device) -> torch.device:
    """Batches leave from the host's memory, so a GPU that cannot draw them is of no use."""
    obstacle = None if device.type == "cpu" else kernel_obstacle(device)
    if obstacle is None:
        return device
    warn(obstacle.explained("Batches are drawn on the CPU"))
    return torch.device("cpu")
