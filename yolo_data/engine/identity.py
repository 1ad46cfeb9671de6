"""The identity of a training run, which a saved state must match to be loaded."""

from __future__ import annotations

import copy
from typing import Any

from yolo_data.engine.stages import Stages
from yolo_data.plan.labels import has_tight_boxes


def identity_of(stages: Stages) -> dict[str, Any]:
    """Return all that decides the samples. The rank, the threads and the device do not.

    Users store these entries in their checkpoints. So a name never changes, and a new entry is left
    out wherever its feature is not in use.
    """
    index, planner, recipe = stages.index, stages.planner, stages.recipe
    identity = {
        "dataset": f"{len(index)} images, {index.fingerprint}",
        "seed": planner.seed,
        "batch_size": stages.share.batch_size,
        "world_size": stages.share.world_size,
        **copy.deepcopy(recipe.saved),
    }
    if planner.weights is not None:
        identity["image_weights"] = planner.weights_digest
    if groups := max(part.regrouped_by for part in index.parts):
        identity["val_groups"] = groups
    if index.tiling:
        identity["tiles"] = index.tiling.fingerprint
        if index.tiling.is_by_content:
            identity["empty_tiles_by_path"] = False
    elif planner.groups is not None:
        identity["layout of the shards"] = planner.groups_digest
    if planner.groups is not None and recipe.is_training:
        identity["block_size"] = recipe.block_size  # Shards and tiles are shuffled block by block.
    if recipe.has_hook:
        identity["augment"] = True
    is_tight = has_tight_boxes(index, recipe)
    if is_tight:
        identity["tight_boxes"] = True
    if (recipe.uses_shapes or is_tight) and index.geometry:
        identity["shapes"] = index.geometry.fingerprint
    if recipe.task == "pose":
        identity["keypoints"] = stages.builder.spec.task.keypoints
        identity["flip_idx"] = list(stages.builder.recipe.flip_idx)
    return identity
