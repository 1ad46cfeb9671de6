"""A loader's saved state: a position, and the identity of the run in which it has its meaning."""

from __future__ import annotations

import json
from dataclasses import replace
from typing import Any, Dict, Iterable, Mapping

from yolo_data.config.keys import AS_CLOSING_EPOCH, AS_MAX_BBOX
from yolo_data.config.settings import (
    AUGMENTATION_KEYS,
    CHANNELS_WERE_STATED,
    KEYS,
    MAX_BBOX_WAS_RAISED,
    name_in_states,
)
from yolo_data.errors import DataError, warn
from yolo_data.order.share import EpochShare, Position, parts_in
from yolo_data.support.arguments import whole_number

Identity = Dict[str, Any]  # All that decides a run's samples. A state holds it under "run".
FORMAT_VERSION = 2  # Version 1 differs only in never having the key "earlier".
# Raise it when a corrected reading can change a dataset's index. A state without one has 1.
_READER_VERSION = 3
_KEYS_OF_EVERY_STATE = {"version", "epoch", "step", "run"}

# Entries of an identity.
_INDEX_ENTRIES = {"dataset", "image_weights"}
_SHARE_ENTRIES = {"batch_size", "world_size", "steps"}
_ALLOWED_TO_CHANGE = {  # None of them changes the order of an epoch.
    AS_MAX_BBOX.name,
    AS_CLOSING_EPOCH.name,
    MAX_BBOX_WAS_RAISED,
    CHANNELS_WERE_STATED,
}


def saved_state(identity: Identity, position: Position) -> dict[str, Any]:
    state = {
        "version": FORMAT_VERSION,
        "epoch": position.epoch,
        "step": position.step,
        "run": identity,
        "reader": _READER_VERSION,
    }
    if position.earlier:
        state["earlier"] = [list(part) for part in position.earlier]
    return state


def identity_in(state: Any) -> Identity | None:
    """Return the identity in a state, or None if the state is from another library's loader."""
    if isinstance(state, Mapping) and state.keys() >= _KEYS_OF_EVERY_STATE:
        return dict(state["run"])
    return None


def position_in(
    state: Mapping[str, Any], identity: Identity, steps: int, share: EpochShare | None, strict: bool
) -> Position:
    """Return where a loader goes on from a saved state.

    `identity`, `steps` and `share` are the loader's. Without a share its order is unknown, so its
    batch size and world size may change only between epochs.
    """
    position = _saved_position(state)
    saved = state["run"]
    may_resize = share is not None or position.step == 0
    differences = _differences(saved, identity, may_resize)
    reader_version = whole_number("The state's reader", state.get("reader", 1), 1)
    only_index_differs = "dataset" in differences and differences.keys() <= _INDEX_ENTRIES
    is_read_differently = reader_version < _READER_VERSION and only_index_differs
    if is_read_differently:
        warn(
            f"The state is from an earlier release, and its {differences['dataset']}. This release "
            "may read the dataset more correctly, so the run resumes at its position, but with "
            "other samples than it would have had. Make sure that it is the same dataset."
        )
    elif differences and strict:
        advice = _how_to_resume(saved, identity, differences)
        raise DataError(
            f"The state is from a different run: {'; '.join(differences.values())}. "
            f"{advice}To go on all the same, pass strict=False."
        )
    elif differences:
        has_same_length = _sample_count(saved) == _sample_count(identity)
        keeps_position = has_same_length and _SHARE_ENTRIES.isdisjoint(differences)
        where = "at its position in" if keeps_position else "from the start of"
        for difference in differences.values():
            warn(f"The state's {difference}. The run goes on {where} epoch {position.epoch}.")
        if not keeps_position:
            position = Position(position.epoch, 0)

    saved_share = _saved_share(saved, share) if share else None
    saved_steps = saved_share.steps if saved_share else steps
    if position.step >= saved_steps:
        if is_read_differently:
            return Position(position.epoch + 1, 0)
        raise DataError(f"The state is at step {position.step} of an epoch of {saved_steps} steps.")
    if saved_share and share:
        saved_share.check(position)
        return share.position_after(saved_share, position)
    return position


def _saved_position(state: Any) -> Position:
    if not isinstance(state, Mapping) or not isinstance(state.get("run"), Mapping):
        raise DataError("This is not a state from Loader.state_dict().")
    if state.get("version") not in range(1, FORMAT_VERSION + 1):
        raise DataError(
            f"The state has format version {state.get('version')!r}, and this release of "
            f"yolo_data reads up to {FORMAT_VERSION}. Upgrade yolo_data."
        )
    epoch = whole_number("The state's epoch", state.get("epoch"), 0)
    step = whole_number("The state's step", state.get("step"), 0)
    return Position(epoch, step, parts_in(state.get("earlier", ())))


def _saved_share(saved: Identity, share: EpochShare) -> EpochShare:
    batch_size = whole_number("The state's batch_size", saved.get("batch_size"), 1)
    world_size = whole_number("The state's world_size", saved.get("world_size"), 1)
    return replace(share, batch_size=batch_size, world_size=world_size)


def _differences(saved: Identity, current: Identity, may_resize: bool) -> dict[str, str]:
    """Return a phrase for each entry whose change alters the run, by the entry's name."""
    ignored = set(_ALLOWED_TO_CHANGE)
    if may_resize:
        ignored |= _SHARE_ENTRIES
    if "contents" not in saved:  # Release 0.2.0 did not save it.
        ignored.add("contents")
    if "input_channels" not in saved and not current.get(CHANNELS_WERE_STATED):
        ignored.add("input_channels")  # Release 0.3.0 did not save a number that the user set.
    if current.get(MAX_BBOX_WAS_RAISED):  # The user did not ask for another number.
        ignored.remove(AS_MAX_BBOX.name)
    return {
        name: f"{name} was {saved.get(name)!r} and is {current.get(name)!r}"
        for name in {**current, **saved}
        if saved.get(name) != current.get(name) and name not in ignored
    }


def _how_to_resume(saved: Identity, current: Identity, entries: Iterable[str]) -> str:
    """Return advice on the config keys that restore the differing `entries`, if any keys do."""
    values = {}
    if _augments(saved) != _augments(current) and current.get("mode") == saved.get("mode"):
        values[f"dataset.{current['mode']}.data_aug"] = json.dumps(_augments(saved))
    for entry in entries:
        values.update(_keys_for(entry, saved))
    if not _augments(saved):  # The strengths then have no effect.
        values = {name: value for name, value in values.items() if name not in AUGMENTATION_KEYS}
    if not values:
        return ""
    if saved.get(AS_MAX_BBOX.name) != current.get(AS_MAX_BBOX.name):
        values.update(_keys_for(AS_MAX_BBOX.name, saved))
    changes = " and ".join(f"{name} to {value}" for name, value in values.items())
    advice = f"For the samples of the saved run, set {changes}. "
    if "dataset.val_groups" in values:
        advice += "If you call split() yourself, pass it that value as groups instead. "
    return advice


def _augments(identity: Identity) -> bool:
    """Say whether a run has `data_aug`. Every such run saves `fliplr`, and no other does."""
    return name_in_states("dataset.train.fliplr") in identity


def _keys_for(entry: str, saved: Identity) -> dict[str, str]:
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


def _sample_count(identity: Identity) -> str:
    """Return a BatchLoader's entry `samples`, or the count that begins a Loader's `dataset`."""
    return str(identity.get("samples", identity.get("dataset"))).partition(" ")[0]
