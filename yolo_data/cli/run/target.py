"""What the options of `run` ask for: the config, and an IPU, a GPU or the CPU for the model."""

from __future__ import annotations

import argparse
from typing import Any, NamedTuple, Sequence

import torch

from yolo_data import ipu
from yolo_data.cli import loaders, options
from yolo_data.config import Settings, keys_set_by_user, load_config
from yolo_data.devices.choice import chosen_device
from yolo_data.errors import DataError
from yolo_data.graphcore.flags import KEY_BY_FLAG, SETTING_BY_SWITCH
from yolo_data.ipu.options import import_poptorch, is_simulated
from yolo_data.storage.paths import StrPath
from yolo_data.support.arguments import checked_mode
from yolo_data.support.wording import counted

_FLAG_KEYS = (*KEY_BY_FLAG.values(), *(key for key, _ in SETTING_BY_SWITCH.values()))
THRESHOLD_KEY = "inference.class_conf_threshold"
_SCORING_THRESHOLD = 0.001  # Average precision needs the doubtful detections too.


class Target(NamedTuple):
    """Where the model runs."""

    device: torch.device  # Where batches arrive, which for an IPU is the CPU.
    name: str
    ipu_options: Any = None

    @property
    def is_ipu(self) -> bool:
        return self.ipu_options is not None


def config_from(arguments: argparse.Namespace) -> Any:
    """Merge the config file, then the KEY VALUE pairs, then Graphcore's flags."""
    given = {key: getattr(arguments, key) for key in _FLAG_KEYS}
    given["model.mode"], given["system.num_workers"] = arguments.mode, arguments.num_workers
    overrides = list(arguments.overrides)
    for key, value in given.items():
        if value is not None:
            overrides += [key, value]
    cfg = load_config(arguments.config, overrides)
    checked_mode(cfg.model.mode, "test_inference")
    # The threshold in the shipped config suits plots, and is not the user's choice.
    is_scored = scores_weights(arguments, cfg)
    if is_scored and THRESHOLD_KEY not in keys_set_by_user(arguments.config, overrides):
        cfg.inference.class_conf_threshold = _SCORING_THRESHOLD
    return cfg


def scores_weights(arguments: argparse.Namespace, cfg: Any) -> bool:
    """Say whether this run measures the accuracy of a checkpoint."""
    has_detections = cfg.model.mode in ("test", "val") and cfg.inference.nms
    return bool(has_detections) and arguments.weights is not None


def chosen_target(
    arguments: argparse.Namespace, settings: Settings, dataset_paths: Sequence[StrPath]
) -> Target:
    asked = arguments.device
    if getattr(arguments, "model.ipu") is not None:  # `--cpu`, which also rules out a GPU.
        if asked not in ("auto", "cpu"):
            raise DataError(f"--cpu contradicts --device {asked}. Give one of them.")
        asked = "cpu"
    why_no_ipu = None
    if asked == "ipu" or (asked == "auto" and settings.model.ipu):
        why_no_ipu = _why_no_ipu(
            settings.system.num_ipus, needs_hardware=not arguments.compile_only
        )
        if why_no_ipu is None:
            kind = "simulated IPU" if is_simulated() else "IPU"
            name = f"ipu ({counted(settings.system.num_ipus, kind)})"
            return Target(
                torch.device("cpu"), name, _ipu_options(arguments, settings, dataset_paths)
            )
        if asked == "ipu":
            import_poptorch()  # If the import fails, its error gives the remedy.
            raise DataError(f"Cannot use the device 'ipu', since {why_no_ipu}.")
    device = chosen_device(asked)
    if why_no_ipu:
        kind = "GPU" if device.type == "cuda" else "CPU"
        print(f"model.ipu is true, but {why_no_ipu}. Falling back to the {kind}.")
    if arguments.profile_dir is not None:
        print("--profile-dir is for an IPU, so no profile is written.")
    return Target(device, loaders.device_name(device))


def _why_no_ipu(num_ipus: int, needs_hardware: bool) -> str | None:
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
        folder = options.outside_dataset(
            settings.training.exec_cache_path, "exec_cache", dataset_paths
        )
        ipu_options.enableExecutableCaching(str(folder))
    if arguments.compile_only and not is_simulated():  # The simulator refuses an offline target.
        ipu_options.useOfflineIpuTarget()
    if arguments.profile_dir is not None:
        ipu_options.enableProfiling(str(options.chosen_file(arguments.profile_dir, dataset_paths)))
    return ipu_options
