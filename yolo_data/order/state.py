"""What a loader resumes from: a position, and what must match for it to mean the same."""

from __future__ import annotations

import json
from dataclasses import replace
from typing import Any, Iterable, Mapping

from yolo_data.config.keys import AS_CLOSING_EPOCH, AS_MAX_BBOX
from yolo_data.config.settings import (
    AUGMENTATION_KEYS,
    CHANNELS_WERE_STATED,
    KEYS,
    MAX_BBOX_WAS_RAISED,
    name_in_states,
)
from yolo_data.errors import DataError, warn
from yolo_data.order.share import EpochPart, EpochShare, Position, parts_in
from yolo_data.support.arguments import whole_number

FORMAT_VERSION = 1
_VERSION_WITH_PARTS = 2  # Only for a state that has some, which release 0.2.0 would misread.
STATE_KEYS = frozenset(["version", "epoch", "step", "run"])  # Those that every release writes.
# Raise it when a corrected reading can change a dataset's index. Release 0.2.0 wrote none, for 1.
_READER_VERSION = 3
_FROM_THE_INDEX = {"dataset", "image_weights"}
_OF_THE_SHARE = ("batch_size", "world_size", "steps")
_FREE = (AS_MAX_BBOX.name, AS_CLOSING_EPOCH.name)  # Neither changes the order of an epoch.


def saved_state(run: dict[str, Any], position: Position) -> dict[str, Any]:
    epoch, step, earlier = position
    state = {"version": FORMAT_VERSION, "epoch": epoch, "step": step, "run": run}
    if earlier:
        state.update(version=_VERSION_WITH_PARTS, earlier=list(map(list, earlier)))
    return {**state, "reader": _READER_VERSION}


def position_in(
    state: Mapping[str, Any],
    run: dict[str, Any],
    steps: int,
    share: EpochShare | None,
    strict: bool,
) -> Position:
    """Return where a loader of so many `steps` goes on. Without `share`, its order is unknown."""
    position, saved = _saved_position(state), state["run"]
    differences = _differences(saved, run, is_elastic=bool(share or not position.step))
    is_older = whole_number("The state's reader", state.get("reader", 1), 1) < _READER_VERSION
    is_reread = is_older and "dataset" in differences and differences.keys() <= _FROM_THE_INDEX
    if is_reread:
        warn(
            f"The state is from an earlier release, and its {differences['dataset']}. This release "
            "may read the dataset more correctly, so the run resumes at its position, but with "
            "other samples than it would have had. Make sure that it is the same dataset."
        )
    elif differences and strict:
        raise DataError(
            f"The state is from a different run: {'; '.join(differences.values())}. "
            f"{_how_to_resume(saved, run, differences)}To go on all the same, pass strict=False."
        )
    elif differences:
        has_meaning = _length(saved) == _length(run) and differences.keys().isdisjoint(
            _OF_THE_SHARE
        )
        place = "at its position in" if has_meaning else "from the start of"
        for difference in differences.values():
            warn(f"The state's {difference}. The run goes on {place} epoch {position.epoch}.")
        position = position if has_meaning else Position(position.epoch, 0)

    old = share and replace(share, **{name: _size(saved, name) for name in _OF_THE_SHARE[:2]})
    if position.step >= (old_steps := old.steps if old else steps):
        if is_reread:
            return Position(position.epoch + 1, 0)
        raise DataError(f"The state is at step {position.step} of an epoch of {old_steps} steps.")
    return _moved(position, old, share) if old and share else position


def _saved_position(state: Any) -> Position:
    if not isinstance(state, Mapping) or not isinstance(state.get("run"), Mapping):
        raise DataError("This is not a state from Loader.state_dict().")
    if state.get("version") not in (FORMAT_VERSION, _VERSION_WITH_PARTS):
        raise DataError(
            f"The state has format version {state.get('version')!r}, and this release of "
            f"yolo_data reads up to {_VERSION_WITH_PARTS}. Upgrade yolo_data."
        )
    epoch, step = (
        whole_number(f"The state's {key}", state.get(key), 0) for key in ("epoch", "step")
    )
    return Position(epoch, step, parts_in(state.get("earlier", ())))


def _differences(saved: Mapping[str, Any], run: dict[str, Any], is_elastic: bool) -> dict[str, str]:
    free = {*_FREE, *_OF_THE_SHARE} if is_elastic else {*_FREE}
    free |= {"contents"} - saved.keys()  # Release 0.2.0 did not save it.
    free |= {MAX_BBOX_WAS_RAISED, CHANNELS_WERE_STATED}
    if not run.get(CHANNELS_WERE_STATED):  # Release 0.3.0 did not save the user's own number.
        free |= {"input_channels"} - saved.keys()
    if run.get(MAX_BBOX_WAS_RAISED):  # The user did not ask for another number.
        free.remove(AS_MAX_BBOX.name)
    return {
        name: f"{name} was {saved.get(name)!r} and is {run.get(name)!r}"
        for name in {**run, **saved}
        if saved.get(name) != run.get(name) and name not in free
    }


def _how_to_resume(
    saved: Mapping[str, Any], run: dict[str, Any], differences: Iterable[str]
) -> str:
    """Give the config keys and values of the saved run, for those differences that are keys."""
    values = {}
    if _augments(saved) != _augments(run) and run.get("mode") == saved.get("mode"):
        values[f"dataset.{run['mode']}.data_aug"] = json.dumps(_augments(saved))
    for difference in differences:
        values.update(_keys_for(difference, saved))
    if not _augments(saved):  # The strengths then have no effect.
        values = {name: value for name, value in values.items() if name not in AUGMENTATION_KEYS}
    if values and saved.get(AS_MAX_BBOX.name) != run.get(AS_MAX_BBOX.name):
        values.update(_keys_for(AS_MAX_BBOX.name, saved))
    if not values:
        return ""
    steps = " and ".join(f"{name} to {value}" for name, value in values.items())
    advice = f"For the samples of the saved run, set {steps}. "
    if "dataset.val_groups" in values:
        advice += "If you call split() yourself, pass it that value as groups instead. "
    return advice


def _augments(run: Mapping[str, Any]) -> bool:
    """Every run with `data_aug` saves this key, and no other does."""
    return name_in_states("dataset.train.fliplr") in run


def _keys_for(entry: str, saved: Mapping[str, Any]) -> dict[str, str]:
    """Return the config keys behind an entry of a state, with their values as users write them."""
    names = [name for name in KEYS if KEYS[name].saved and name_in_states(name) == entry]
    if "model.image_size" in names and entry in saved:  # Such as 640, or "640x384".
        width, _, height = str(saved[entry]).partition("x")
        if height:
            return {"model.image_width": width, "model.image_height": height}
        return {"model.image_size": width}
    if len(names) != 1:
        return {}
    key = KEYS[names[0]]
    assert key.saved
    if entry not in saved and key.saved.if_absent:
        return {names[0]: key.saved.if_absent}
    return {names[0]: json.dumps(saved.get(entry, key.default), default=str)}


def _length(run: Mapping[str, Any]) -> str:
    """A BatchLoader counts `samples`. A Loader's `dataset` begins with its count."""
    return str(run.get("samples", run.get("dataset"))).partition(" ")[0]


def _size(saved: Mapping[str, Any], name: str) -> int:
    return whole_number(f"The state's {name}", saved.get(name), 1)


def _moved(position: Position, old: EpochShare, new: EpochShare) -> Position:
    """Return the position in the `new` share that has the same samples still to come."""
    old.check(position)
    if old == new:
        return position
    epoch, step, earlier = position
    if step > old.first_step(earlier):
        earlier += (EpochPart(old.batch_size, old.world_size, old.steps - step),)
    return Position(epoch, new.first_step(earlier), earlier)
