"""Finding PopTorch. Importing it installs hooks for the whole process, so that waits for use."""

from __future__ import annotations

import os
from typing import Any

from yolo_data.errors import DataError
from yolo_data.redaction import redacted_cause
from yolo_data.support.arguments import whole_number

_SIMULATOR_VARIABLES = ("POPTORCH_IPU_MODEL", "POPTORCH_SMALL_IPU_MODEL")


def import_poptorch() -> Any:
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
