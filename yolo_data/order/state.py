"""What a loader resumes from: a position, and what must match for it to mean the same."""

from __future__ import annotations

from typing import Any, Mapping

from yolo_data.errors import DataError, warn
from yolo_data.support.arguments import whole_number

FORMAT_VERSION = 1
STATE_KEYS = frozenset(["version", "epoch", "step", "run"])  # Those that every release writes.
# Raise it when a corrected reading can change a dataset's index. Release 0.2.0 wrote none, for 1.
_READER_VERSION = 2
_FROM_THE_INDEX = {"dataset", "image_weights"}


def saved_state(run: dict[str, Any], epoch: int, step: int) -> dict[str, Any]:
    return {
        "version": FORMAT_VERSION,
        "epoch": epoch,
        "step": step,
        "run": run,
        "reader": _READER_VERSION,
    }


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
    differences = {
        name: f"{name} was {saved.get(name)!r} and is {run.get(name)!r}"
        for name in {**run, **saved}
        if saved.get(name) != run.get(name)
    }
    is_older = whole_number("The state's reader", state.get("reader", 1), 1) < _READER_VERSION
    is_reread = is_older and "dataset" in differences and differences.keys() <= _FROM_THE_INDEX
    if differences and not is_reread:
        raise DataError(f"The state is from a different run: {'; '.join(differences.values())}.")
    epoch, step = (
        whole_number(f"The state's {key}", state.get(key), 0) for key in ("epoch", "step")
    )
    if is_reread:
        warn(
            f"The state is from an earlier release, and its {differences['dataset']}. This release "
            "may read the dataset more correctly, so the run resumes at its position, but with "
            "other samples than it would have had. Make sure that it is the same dataset."
        )
        return (epoch, step) if step < steps else (epoch + 1, 0)
    if step >= steps:
        raise DataError(f"The state is at step {step} of an epoch of {steps} steps.")
    return epoch, step
