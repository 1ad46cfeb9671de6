"""What a Loader resumes from: a position, and what must match for it to mean the same."""

from __future__ import annotations

from dataclasses import asdict
from typing import Any, Mapping

from yolo_data.arguments import whole_number
from yolo_data.engine.stages import Stages
from yolo_data.errors import DataError

FORMAT_VERSION = 1


def saved_state(stages: Stages, epoch: int, step: int) -> dict[str, Any]:
    return {"version": FORMAT_VERSION, "epoch": epoch, "step": step, "run": _run_of(stages)}


def position_in(state: Mapping[str, Any], stages: Stages) -> tuple[int, int]:
    """Return the epoch and step of `state`, or raise if it was saved by a different run."""
    if not isinstance(state, Mapping) or not isinstance(state.get("run"), Mapping):
        raise DataError("This is not a state from Loader.state_dict().")
    if state.get("version") != FORMAT_VERSION:
        raise DataError(
            f"The state has format version {state.get('version')!r}, and this release of "
            f"yolo_data reads {FORMAT_VERSION}. Upgrade yolo_data."
        )
    saved, current = state["run"], _run_of(stages)
    differences = [
        f"{name} was {saved.get(name)!r} and is {current.get(name)!r}"
        for name in {**current, **saved}
        if saved.get(name) != current.get(name)
    ]
    if differences:
        raise DataError(f"The state is from a different run: {'; '.join(differences)}.")
    epoch, step = (
        whole_number(f"The state's {key}", state.get(key), 0) for key in ("epoch", "step")
    )
    if step >= stages.share.steps:
        raise DataError(f"The state is at step {step} of an epoch of {stages.share.steps} steps.")
    return epoch, step


def _run_of(stages: Stages) -> dict[str, Any]:
    """Name all that decides the samples. Rank, threads and device do not."""
    recipe = asdict(stages.recipe)
    return {
        "dataset": f"{len(stages.index)} images, {stages.index.fingerprint}",
        "mode": "train" if recipe.pop("is_training") else "test",
        "seed": stages.seed,
        "batch_size": stages.share.batch_size,
        "world_size": stages.share.world_size,
        **(recipe.pop("augmentation") or {}),
        **recipe,
    }
