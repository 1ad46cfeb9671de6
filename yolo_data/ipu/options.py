"""Finding PopTorch, and making its Options from a config."""

from __future__ import annotations

import os
from typing import Any

import torch

from yolo_data.config import Config, expanded_config, loader_settings, settings_of
from yolo_data.errors import DataError
from yolo_data.redaction import redacted_cause
from yolo_data.support.arguments import checked_mode, whole_number

_SIMULATOR_VARIABLES = ("POPTORCH_IPU_MODEL", "POPTORCH_SMALL_IPU_MODEL")


def import_poptorch() -> Any:
    """Import PopTorch on first use, since that installs hooks for the whole process."""
    try:
        import poptorch
    except (ImportError, AssertionError) as error:  # It asserts on the version of torch.
        raise DataError(
            f"An IPU needs PopTorch, which cannot be imported ({error}). Install the wheel from "
            "Graphcore's Poplar SDK and source the SDK's enable.sh scripts, or use a GPU or CPU."
        ) from redacted_cause(error)
    return poptorch


def is_simulated() -> bool:
    return any(os.environ.get(name, "") not in ("", "0") for name in _SIMULATOR_VARIABLES)


def is_available(num_ipus: int = 1) -> bool:
    """Say whether PopTorch is installed, with that many IPUs or with its simulator selected."""
    num_ipus = whole_number("num_ipus", num_ipus, 1)
    try:
        poptorch = import_poptorch()
    except DataError:
        return False
    power_of_two = 1 << (num_ipus - 1).bit_length()  # IPUs are attached only in such groups.
    return is_simulated() or bool(poptorch.ipuHardwareIsAvailable(power_of_two))


def options_from_config(cfg: Config | None, mode: str | None = None) -> Any:
    """Return the `poptorch.Options` that Graphcore's YOLOv4 app makes from this config.

    `mode` is `"train"`, `"test"` or `"test_inference"`, and defaults to `model.mode`. The result
    can still be changed, until a loader or a model takes it.
    """
    cfg = expanded_config(cfg)
    checked, settings = loader_settings(cfg), settings_of(cfg)
    model, num_ipus = checked.model, checked.system.num_ipus
    mode = checked_mode(model.mode if mode is None else mode, "test_inference")
    stages = len(model.pipeline_splits) + 1
    if num_ipus < stages:
        raise DataError(
            f"model.pipeline_splits spreads the model over {stages} IPUs, but system.num_ipus is "
            f"{num_ipus}."
        )

    poptorch = import_poptorch()
    options = poptorch.Options()
    options.deviceIterations(settings.ipuopts.device_iterations)
    options.replicationFactor(num_ipus // stages)
    options.autoRoundNumIPUs(True)
    if settings.training.exec_cache_path:
        options.enableExecutableCaching(settings.training.exec_cache_path)
    if settings.ipuopts.available_memory_proportion:
        proportions = _by_ipu(settings.ipuopts.available_memory_proportion, num_ipus, stages)
        options.setAvailableMemoryProportion(proportions)
    if model.precision != "single":
        options.Precision.setPartialsType(torch.float16)
    if mode == "train":
        options.Training.gradientAccumulation(settings.ipuopts.gradient_accumulation)
        options.Training.setAutomaticLossScaling(settings.training.auto_loss_scaling)
        options.Precision.enableStochasticRounding(settings.training.stochastic_rounding)
        options.outputMode(poptorch.OutputMode.Sum)
        options.setExecutionStrategy(
            poptorch.ShardedExecution()
            if model.sharded
            else poptorch.PipelinedExecution(poptorch.AutoStage.AutoIncrement)
        )
    return options


def combined_batch_size(options: Any, micro_batch_size: int) -> int:
    """Return how many samples one call of a model with these options consumes."""
    if not isinstance(options, import_poptorch().Options):
        raise DataError(f"options must be a poptorch.Options, not a {type(options).__name__}.")
    return (
        whole_number("micro_batch_size", micro_batch_size, 1)
        * options.device_iterations
        * (options.replication_factor // options.input_group_size)
        * options.Training.gradient_accumulation
    )


def loader_keywords(options: Any, micro_batch_size: int) -> dict[str, int]:
    """Return the keywords with which the loader of this process is made."""
    return {
        "batch_size": combined_batch_size(options, micro_batch_size),
        "rank": options.Distributed.processId,
        "world_size": options.Distributed.numProcesses,
    }


def _by_ipu(proportion: float | tuple[float, ...], num_ipus: int, stages: int) -> dict[str, float]:
    if not isinstance(proportion, tuple):
        proportion = (proportion,) * num_ipus
    elif len(proportion) != stages:
        raise DataError(
            "ipuopts.available_memory_proportion must be one number, or one for each of the "
            f"model's {stages} pipeline stages, not {len(proportion)}."
        )
    return {f"IPU{number}": value for number, value in enumerate(proportion)}
