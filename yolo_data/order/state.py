"""What a loader resumes from: a position, and what must match for it to mean the same."""

from __future__ import annotations

from typing import Any, Mapping

from yolo_data.errors import DataError
from yolo_data.support.arguments import whole_number

FORMAT_VERSION = 1


def saved_state(run: dict[str, Any], epoch: int, step: int) -> dict[str, Any]:
    return {"version": FORMAT_VERSION, "epoch": epoch, "step": step, "run": run}


def position_in(state: Mapping[str, Any], run: dict[str, Any], steps: int) -> tuple[int, int]:
    """Return the epoch and step of `state`, or raise if it was saved by a different run."""
    if not isinstance(state, Mapping) or not isinstance(state.get("run"), Mapping):
        raise DataError("This is not a state from Loader.state_dict().")
    if state.get("version") != FORMAT_VERSION:
        raise DataError(
            f"The state has format version {state.get('version')!r}, and this release of "
            f"yolo_data reads {FORMAT_VERSION}. Upgrade yolo_data."
        )
    saved = state["run"]
    differences = [
        f"{name} was {saved.get(name)!r} and is {run.get(name)!r}"
        for name in {**run, **saved}
        if saved.get(name) != run.get(name)
    ]
    if differences:
        raise DataError(f"The state is from a different run: {'; '.join(differences)}.")
    epoch, step = (
        whole_number(f"The state's {key}", state.get(key), 0) for key in ("epoch", "step")
    )
    if step >= steps:
        raise DataError(f"The state is at step {step} of an epoch of {steps} steps.")
    return epoch, step
