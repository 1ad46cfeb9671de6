"""`yolo-data run`: the config, the data and the device that its options ask for."""

from __future__ import annotations

import argparse
from contextlib import closing
from pathlib import Path
from typing import Any, Sequence

import torch

from yolo_data import ipu
from yolo_data.cli import loaders, options
from yolo_data.cli.run.batch_sources import BatchSource, RepeatedBatches, SplitBatches, Target
from yolo_data.cli.run.measuring import Measurement
from yolo_data.config import Settings, keys_set_by_user, load_config, settings_of
from yolo_data.devices.choice import chosen_device
from yolo_data.errors import DataError
from yolo_data.graphcore.flags import KEY_BY_FLAG, SETTING_BY_SWITCH
from yolo_data.ipu.options import import_poptorch, is_simulated
from yolo_data.reading import roots_of
from yolo_data.redaction import redacted
from yolo_data.storage.paths import StrPath
from yolo_data.support.arguments import checked_mode
from yolo_data.support.defaults import SPLIT_OF_MODE
from yolo_data.support.wording import counted

_DATASET_ROOTS = ("/localdata/datasets", ".")  # Graphcore's default, then the working folder.
_SYNTHETIC_IMAGES = 256
_FLAG_KEYS = (*KEY_BY_FLAG.values(), *(key for key, _ in SETTING_BY_SWITCH.values()))
_THRESHOLD_KEY = "inference.class_conf_threshold"
_SCORING_THRESHOLD = 0.001  # Average precision needs the doubtful detections too.


def run_command(arguments: argparse.Namespace) -> None:
    cfg = config_from(arguments)
    settings = options.allowing_train_on_val(settings_of(cfg))
    mode, data = settings.model.mode, arguments.data
    if arguments.results is not None and (arguments.weights is None or mode not in ("test", "val")):
        raise DataError("--results needs --weights, and mode test or val.")
    if arguments.show_config:
        print(_without_secrets(cfg).dump())
    wandb_init = _wandb_init() if arguments.wandb else None
    if mode == "test_inference":
        paths = data or []
        print("Mode test_inference repeats one image, and reads no dataset.")
    else:
        data = data or _configured_data(settings)
        paths = roots_of(data, SPLIT_OF_MODE[mode], settings.dataset)
    target = _chosen_target(arguments, settings, paths)
    print(f"Device: {target.name}")
    if _scores_weights(arguments, cfg):
        threshold = settings.inference.class_conf_threshold
        print(f"Detections count above a score of {threshold:g} ({_THRESHOLD_KEY}).")
    source: BatchSource
    if mode == "test_inference":
        source = RepeatedBatches(arguments, settings, target)
    else:
        source = SplitBatches(arguments, settings, target, data)
        # The model must take what the dataset gives.
        settings = settings.changed({"model.input_channels": source.settings.model.input_channels})
    with closing(source):
        figures = Measurement(arguments, settings, target, source, paths).figures()
    if wandb_init and figures:
        folder = options.default_output(settings, "wandb", paths)  # wandb adds that name itself.
        with options.writing(folder):
            run = wandb_init(
                project="yolo_data", config=_without_secrets(cfg), dir=str(folder.parent)
            )
        run.log(figures)
        run.finish()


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
    is_scored = _scores_weights(arguments, cfg)
    if is_scored and _THRESHOLD_KEY not in keys_set_by_user(arguments.config, overrides):
        cfg.inference.class_conf_threshold = _SCORING_THRESHOLD
    return cfg


def _scores_weights(arguments: argparse.Namespace, cfg: Any) -> bool:
    """Say whether this run measures the accuracy of a checkpoint."""
    has_detections = cfg.model.mode in ("test", "val") and cfg.inference.nms
    return bool(has_detections) and arguments.weights is not None


def _chosen_target(
    arguments: argparse.Namespace, settings: Settings, dataset_paths: Sequence[StrPath]
) -> Target:
    asked = arguments.device
    if getattr(arguments, "model.ipu") is not None:  # `--cpu`, which also rules out a GPU.
        if asked not in ("auto", "cpu"):
            raise DataError(f"--cpu contradicts --device {asked}. Give one of them.")
        asked = "cpu"
    why_no_ipu = None
    if asked == "ipu" or (asked == "auto" and settings.model.ipu):
        count = settings.system.num_ipus
        why_no_ipu = _why_no_ipu(count, needs_hardware=not arguments.compile_only)
        if why_no_ipu is None:
            ipus = counted(count, "simulated IPU" if is_simulated() else "IPU")
            ipu_options = _ipu_options(arguments, settings, dataset_paths)
            return Target(torch.device("cpu"), f"ipu ({ipus})", ipu_options)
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
    if cache_path := settings.training.exec_cache_path:
        folder = options.outside_dataset(cache_path, "exec_cache", dataset_paths)
        ipu_options.enableExecutableCaching(str(folder))
    if arguments.compile_only and not is_simulated():  # The simulator refuses an offline target.
        ipu_options.useOfflineIpuTarget()
    if arguments.profile_dir is not None:
        ipu_options.enableProfiling(str(options.chosen_file(arguments.profile_dir, dataset_paths)))
    return ipu_options


def _configured_data(settings: Settings) -> list[str]:
    """Find the dataset that `dataset.name` names. If that is only the default, generate one."""
    name = settings.dataset.name
    folders = list(dict.fromkeys(Path(root, name).absolute() for root in _DATASET_ROOTS if name))
    for folder in folders:
        if folder.exists():
            return [str(folder)]
    if settings.dataset.given("name"):
        raise DataError(
            f"dataset.name is {name!r}, but there is no {' and no '.join(map(str, folders))}. Name "
            "the dataset with --data."
        )
    print(
        f"No --data was given, and the dataset {name!r} is not at "
        f"{' or '.join(map(str, folders))}. Using synthetic data."
    )
    return options.synthetic_data(_SYNTHETIC_IMAGES, settings)


def _without_secrets(cfg: Any) -> Any:
    """Copy a config for another party. The URL in a key may be signed, or hold a password."""
    shown = cfg.clone()
    sections = [shown]
    while sections:
        section = sections.pop()
        sections += [value for value in section.values() if isinstance(value, dict)]
        section.update({k: redacted(text) for k, text in section.items() if isinstance(text, str)})
    return shown


def _wandb_init() -> Any:
    try:
        from wandb import init
    except ImportError:
        raise DataError("--wandb needs Weights & Biases: pip install wandb") from None
    return init
