"""Comparing the GPU's renderer with the CPU's, on a few textured samples of a loader's recipe."""

from __future__ import annotations

from dataclasses import replace
from typing import Any, Sequence

import numpy as np

from yolo_data.batch.spec import BatchSpec
from yolo_data.devices.trials import Agreement, Tolerance, waves
from yolo_data.layout.letterbox import OutputSize
from yolo_data.layout.levels import TOP_LEVEL
from yolo_data.pixels.decoder import DecodedForm
from yolo_data.pixels.pool import READ_PAST_END
from yolo_data.plan import Recipe, Samples
from yolo_data.plan.augment import SourceBoxes, plan_samples
from yolo_data.plan.labels.pasting import blank_stencils
from yolo_data.plan.random_streams import RandomStreams
from yolo_data.plan.samples import NO_IMAGE
from yolo_data.render.cpu import CpuRenderer
from yolo_data.render.scene import Renderer, scene_for

# Small and smooth, so that the GPU's float32 coordinates cost a small fraction of a level.
_PICTURE_WH = np.array([[257, 193], [161, 255], [200, 200], [251, 147], [224, 239]])
_WAVELENGTH = 8  # Pixels.
_BOXES = SourceBoxes(  # One in the middle of each picture, for a crop to keep.
    np.tile(np.array([0, 0.5, 0.5, 0.6, 0.6], np.float32), (len(_PICTURE_WH), 1)),
    np.arange(len(_PICTURE_WH) + 1),
)
_STRONG_GAINS = (1.1, 0.7, 1.2)
_SQUARE_SIDE = 5  # Pixels. Its edges fall on every bit of a byte.
_LEVELS = 2  # Fused multiply-add and a GPU's division round differently from the CPU.
_SHARE_AT_PURE_RED = 0.001  # There, a last bit decides whether a gain raises or lowers the hue.
_LEAST_SHARE_REQUIRED = 0.75  # Of a tiny output, in which one row is a large share.


def renderer_trial(renderer: Renderer, recipe: Recipe) -> list[Agreement]:
    """Compare each variant of a recipe. This also compiles every kernel that the loader needs.

    A kernel is compiled for its size, dtype and channels, so the samples have the loader's.
    """
    on_gpu = renderer.with_batch_size(1)
    spec = on_gpu.spec
    form = DecodedForm(spec.size, spec.channels, spec.levels, recipe.fit)
    pictures = [
        _picture(wh, spec, seed) for seed, wh in enumerate(form.stored_wh(_PICTURE_WH).tolist())
    ]
    tolerance, agreements = renderer_tolerance(spec.size), []
    for variant in [recipe, *(recipe.variants - {recipe})]:
        samples = _samples(variant)
        stencils = _stencils(samples, variant)
        actual = _rendered(on_gpu, samples, pictures, stencils, variant)
        expected = _rendered(CpuRenderer(spec), samples, pictures, stencils, variant)
        case = "the recipe" if variant == recipe else "the recipe of the last epochs"
        differences = _differences(actual, expected, spec)
        agreements.append(Agreement.of("renderer", case, differences, tolerance))
    return agreements


def renderer_tolerance(size: OutputSize) -> Tolerance:
    """Allow also for a whole row and column, which rounding can move across the edge of a cell."""
    share_beyond = _SHARE_AT_PURE_RED + 1 / size.width + 1 / size.height
    return Tolerance(_LEVELS, max(1 - share_beyond, _LEAST_SHARE_REQUIRED))


def _picture(wh: Sequence[int], spec: BatchSpec, seed: int) -> np.ndarray:
    fractions = (waves(wh, spec.channels, _WAVELENGTH, seed) + 1) / 2
    return (fractions * spec.levels.top).astype(spec.levels.dtype)


def _samples(recipe: Recipe) -> Samples:
    """Plan one sample as the recipe has it, and two that take each of its steps for certain."""
    image_ids = np.add.outer(np.arange(3), np.arange(recipe.images_per_sample)) % len(_PICTURE_WH)
    usual = plan_samples(image_ids[:1], _PICTURE_WH, _BOXES, recipe, RandomStreams(0))
    certain = plan_samples(image_ids[1:], _PICTURE_WH, _BOXES, _certain(recipe), RandomStreams(1))
    certain.gains[0] = _STRONG_GAINS  # A recipe's gains may be too weak to be missed.
    if certain.colour_maps.size:
        certain.colour_maps[0] = np.eye(3)[[1, 2, 0]]
    return Samples.joined([usual, certain])


def _certain(recipe: Recipe) -> Recipe:
    """Raise the chance of each step that is in use to 1, which needs no other kernel."""
    steps = ("mosaic", "mixup", "cutmix", "copy_paste", "photometric", "zoom_out", "iou_crop")
    changes: dict[str, Any] = {step: 1.0 for step in steps if getattr(recipe, step)}
    if recipe.augmentation and recipe.augmentation.cutout:
        changes["augmentation"] = replace(recipe.augmentation, cutout=1.0)
    return replace(recipe, **changes)


def _stencils(samples: Samples, recipe: Recipe) -> np.ndarray:
    """Share half of a chequerboard's squares among the pastes that each sample has."""
    stencils = blank_stencils(len(samples), samples.paste_count, recipe.size)
    has_paste = samples.image_ids[:, samples.first_paste :] != NO_IMAGE
    across, down = (np.arange(side) // _SQUARE_SIDE for side in recipe.size)
    for paste in range(samples.paste_count):
        shows = np.add.outer(down, across) % (2 * samples.paste_count) == paste
        bits = np.packbits(shows, axis=1, bitorder="little")
        stencils[has_paste[:, paste], paste, :, : bits.shape[1]] = bits
    return stencils


def _rendered(
    renderer: Renderer,
    samples: Samples,
    pictures: list[np.ndarray],
    stencils: np.ndarray,
    recipe: Recipe,
) -> np.ndarray:
    """Render each sample as a batch of one, and read them back as (B, C, H, W)."""
    backend, image_ids = renderer.source_backend, samples.image_ids
    spare_bytes = np.zeros(READ_PAST_END, np.uint8)
    picture_wh = np.array([picture.shape[1::-1] for picture in pictures])
    with backend.activated():
        held = [backend.upload(np.append(each.view(np.uint8), spare_bytes)) for each in pictures]
        addresses = np.array([memory.data_ptr() for memory in held])[image_ids]
        addresses[image_ids == NO_IMAGE] = 0
        scene = scene_for(samples, picture_wh[image_ids], addresses, stencils, recipe.smooths)
        batches = [renderer.new_images() for _ in range(len(samples))]
        for images in batches:
            with backend.writing(images) as pixels:
                pixels.fill(0)  # Reused memory may hold the right pixels of an earlier trial.
        for render in renderer.render_calls(scene, batches):
            render()
        return np.concatenate([images.cpu().numpy() for images in batches])


def _differences(actual: np.ndarray, expected: np.ndarray, spec: BatchSpec) -> np.ndarray:
    """Subtract, and return levels, whatever the dtype and the normalisation."""
    with np.errstate(all="ignore"):  # A broken kernel may write any bits.
        differences = np.subtract(actual, expected, dtype=np.float32)
        if spec.image_dtype.is_floating_point:
            _, std = spec.form.mean_and_std(spec.channels)
            differences *= TOP_LEVEL * std[:, None, None]
    return differences
