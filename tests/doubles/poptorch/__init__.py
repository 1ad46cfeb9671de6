"""A stand-in for PopTorch 3.4, as strict as the real one where a data pipeline meets it.

Put `tests/doubles` on the path, as the `poptorch` fixture does. Models run on the CPU. It shows
that code keeps PopTorch's rules, and nothing about speed or about what compiles for an IPU.
"""

import os

from . import optim
from .enums import AutoStage, DataLoaderMode, Error, OutputMode, SharingStrategy
from .executor import BeginBlock, PoplarExecutor, identity_loss, inferenceModel, trainingModel
from .loading import DataLoader
from .options import Options, PipelinedExecution, ShardedExecution, is_simulated

__all__ = [
    "AutoStage",
    "BeginBlock",
    "DataLoader",
    "DataLoaderMode",
    "Error",
    "Options",
    "OutputMode",
    "PipelinedExecution",
    "PoplarExecutor",
    "ShardedExecution",
    "SharingStrategy",
    "identity_loss",
    "inferenceModel",
    "ipuHardwareIsAvailable",
    "optim",
    "trainingModel",
]


def ipuHardwareIsAvailable(num_ipus=1):
    """The double has as many IPUs as POPTORCH_DOUBLE_IPUS says, or else 16."""
    is_power_of_two = num_ipus & (num_ipus - 1) == 0
    return (
        is_power_of_two
        and not is_simulated()
        and num_ipus <= int(os.environ.get("POPTORCH_DOUBLE_IPUS", 16))
    )
