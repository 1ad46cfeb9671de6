"""Where `run` puts the model: on an IPU, a GPU or the CPU."""

from __future__ import annotations

import argparse
from typing import Any, NamedTuple, Sequence

import torch

from yolo_data import ipu
from yolo_data.cli import loaders, output
from yolo_data.cli.run import flags
from yolo_data.config import Settings
from yolo_data.devices.choice import chosen_device
from yolo_data.errors import DataError
from yolo_data.ipu.options import import_poptorch, is_simulated
from yolo_data.storage.textfiles import StrPath
from yolo_data.support.wording import counted


class Target(NamedTuple):
    device: torch.device  # Where batches arrive, which for an IPU is the CPU.
    name: str
    ipu_options: Any = None

    @property
    def is_ipu(self) -> bool:
        return self.ipu_options is not None


def chosen_target(
    arguments: argparse.Namespace, settings: Settings, dataset_paths: Sequence[StrPath]
) -> Target:
    asked = arguments.device
    if flags.asks_for_cpu(arguments):
        if asked not in ("auto", "cpu"):
            raise DataError(f"--cpu contradicts --device {asked}. Give one of them.")
        asked = "cpu"
    obstacle = None
    if asked == "ipu" or (asked == "auto" and settings.model.ipu):
        obstacle = _ipu_obstacle(
            settings.system.num_ipus, needs_hardware=not arguments.compile_only
        )
        if obstacle is None:
            kind = "simulated IPU" if is_simulated() else "IPU"
            name = f"ipu ({counted(settings.system.num_ipus, kind)})"
            return Target(
                torch.device("cpu"), name, _ipu_options(arguments, settings, dataset_paths)
            )
        if asked == "ipu":
            import_poptorch()  # If that is the obstacle, its own error gives the remedy.
            raise DataError(f"Cannot use the device 'ipu', since {obstacle}.")
    device = chosen_device(asked)
    if obstacle:
        kind = "GPU" if device.type == "cuda" else "CPU"
        print(f"model.ipu is true, but {obstacle}. Falling back to the {kind}.")
    if arguments.profile_dir is not None:
        print("--profile-dir is for an IPU, so no profile is written.")
    return Target(device, loaders.device_name(device))


def _ipu_obstacle(num_ipus: int, needs_hardware: bool) -> str | None:
    try:
        import_poptorch()
    except DataError:
        return "PopTorch cannot be imported"
    if needs_hardware and not ipu.is_available(num_ipus):
        return f"PopTorch does not find {counted(num_ipus, 'IPU')}"
    return None


def _ipu_options(
    arguments: argparse.Namespace, settings: Settings, dataset_paths: Sequence[StrPath]
) -> Any:
    ipu_options = ipu.options_from_config(settings, settings.model.mode)
    ipu_options.Distributed.disable()  # Under mpirun, each copy is a whole run of its own.
    if settings.training.exec_cache_path:
        folder = output.default_place(
            settings.training.exec_cache_path, "exec_cache", dataset_paths
        )
        ipu_options.enableExecutableCaching(str(folder))
    if arguments.compile_only and not is_simulated():  # The simulator refuses an offline target.
        ipu_options.useOfflineIpuTarget()
    if arguments.profile_dir is not None:
        ipu_options.enableProfiling(str(output.chosen_file(arguments.profile_dir, dataset_paths)))
    return ipu_options
