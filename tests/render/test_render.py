"""Both renderers, against the oracle and against each other."""

import cv2
import numpy as np
import pytest
import torch

from tests import oracle
from tests.helpers import config, one_epoch, texture, write, write_dataset
from yolo_data import open_index
from yolo_data.config import ModelSettings, loader_settings

RECIPES = {
    "default": {},
    "flips": {"flipud": 0.5, "scale": 0, "translate": 0},
    "projective": {"degrees": 180, "shear": 15, "perspective": 0.002, "mosaic_jitter": 1},
    "vivid": {"hsv_h_gain": 1, "hsv_s_gain": 1, "hsv_v_gain": 1, "translate": 0.5},
}


def hwc(images):
    return images.permute(0, 2, 3, 1).numpy().astype(float)


@pytest.mark.parametrize("recipe", RECIPES)
@pytest.mark.parametrize("mosaic", [True, False])
@pytest.mark.parametrize("color", [True, False])
def test_pixels_match_the_oracle(tmp_path, device, recipe, mosaic, color):
    size = 75  # Not a whole number of vectors.
    for number, wh in enumerate([(size, 51), (38, size), (size, size), (size, 13)]):
        write(tmp_path / f"images/{number}.png", texture(*wh, seed=number))
        write(tmp_path / f"labels/{number}.txt", "0 .5 .5 .5 .5")
    cfg = config(size, {"dataset.mosaic": mosaic, "dataset.color": color}, **RECIPES[recipe])
    assert_like_the_oracle(tmp_path, cfg, device)


@pytest.mark.parametrize(
    ("output_wh", "mosaic", "strengths"),
    [
        ((75, 75), True, {"mixup": 0.6}),
        ((75, 75), False, {"mixup": 1, "degrees": 30}),
        ((75, 75), True, {"cutout": 0.6, "mosaic_probability": 0.5}),
        ((90, 53), True, {"flipud": 0.5}),
        ((41, 80), False, {}),
        ((53, 90), True, {"mixup": 0.7, "cutout": 0.7, "mosaic_probability": 0.7, "shear": 9}),
    ],
)
def test_mixup_cutout_and_oblong_outputs_match_the_oracle(
    tmp_path, device, output_wh, mosaic, strengths
):
    width, height = output_wh
    for number in range(8):
        wh = (width, height - 4 * number) if number % 2 else (width - 4 * number, height)
        write(tmp_path / f"images/{number}.png", texture(*wh, seed=number))
        write(tmp_path / f"labels/{number}.txt", "0 .5 .5 .5 .5")
    keys = {"dataset.mosaic": mosaic, "model.image_width": width, "model.image_height": height}
    assert_like_the_oracle(tmp_path, config(keys=keys, **strengths), device)


def assert_like_the_oracle(data, cfg, device):
    actual = hwc(one_epoch(data, cfg, device, seed=5).images)
    samples = oracle.first_epoch(open_index(data), cfg, seed=5)
    expected, is_inside_cells = map(np.array, zip(*(sample.pixels() for sample in samples)))
    errors = np.abs(actual - expected)[is_inside_cells]
    assert is_inside_cells.mean() > 0.85 and expected.std() > 15
    # A hue gain is discontinuous at pure red, where a last bit can choose either side.
    assert (errors > 0.6).mean() <= (0.001 if cfg.dataset.color else 0)


def test_cells_meet_without_a_seam(tmp_path, device):
    for number in range(4):
        write(tmp_path / f"images/{number}.png", np.full((91, 91, 3), 250, np.uint8))
        write(tmp_path / f"labels/{number}.txt", "0 .5 .5 .5 .5")
    strengths = {"degrees": 45, "scale": 0.1, "translate": 0.02, "mosaic_jitter": 0.1}
    cfg = config(70, {"dataset.color": False}, **strengths)
    assert (one_epoch(tmp_path, cfg, device, batch_size=12).images == 250).all()


@pytest.mark.parametrize(
    ("image_wh", "fitted_wh", "interpolation", "tolerance"),
    [
        ((64, 37), (64, 37), cv2.INTER_NEAREST, 0),
        ((21, 30), (45, 64), cv2.INTER_LINEAR, 1),
        ((333, 201), (64, 39), cv2.INTER_AREA, 1),
        ((2000, 11), (64, 1), cv2.INTER_AREA, 1),
        ((11, 2000), (1, 64), cv2.INTER_AREA, 1),
    ],
)
def test_a_letterbox_is_a_centred_resize(
    tmp_path, device, image_wh, fitted_wh, interpolation, tolerance
):
    image = texture(*image_wh)
    write(tmp_path / "a.png", image)
    expected = np.full((64, 64, 3), 114)
    left, top = ((64 - side) // 2 for side in fitted_wh)
    resized = cv2.resize(image, fitted_wh, interpolation=interpolation)
    expected[top : top + fitted_wh[1], left : left + fitted_wh[0]] = resized
    batch = one_epoch(tmp_path, config(), device, mode="test", batch_size=1)
    assert np.abs(hwc(batch.images)[0] - expected).max() <= tolerance
    assert batch.sizes.tolist() == [list(image_wh)]


def test_one_channel_shows_what_three_show_of_a_grey_image(tmp_path, device):
    for number in range(4):
        write(tmp_path / f"images/{number}.png", texture(90, 61, number)[..., 0])
        write(tmp_path / f"labels/{number}.txt", "0 .5 .5 .5 .5")
    configs = (
        config(50, {"model.input_channels": n}, degrees=20, mixup=0.5, cutout=0.5) for n in (1, 3)
    )
    grey, colour = (one_epoch(tmp_path, cfg, device).images for cfg in configs)
    assert grey.shape == (4, 1, 50, 50)
    assert (grey.int() - colour[:, :1].int()).abs().max() <= 1


@pytest.mark.parametrize("precision", ["half", "mixed", "single"])
def test_floats_are_the_levels_over_255(tmp_path, device, precision):
    data = write_dataset(tmp_path, 4)
    levels = one_epoch(data, config(40), device).images
    cfg = config(40, {"model.uint_io": False, "model.precision": precision})
    floats = one_epoch(data, cfg, device).images
    is_half = device == "cuda" and precision != "single"
    assert floats.dtype == (torch.float16 if is_half else torch.float32)
    torch.testing.assert_close(floats, (levels / 255).to(floats.dtype))


def test_the_kernel_writes_half_floats(tmp_path, interpret_triton, monkeypatch):
    data = write_dataset(tmp_path, 4)
    interpret_triton()
    levels = one_epoch(data, config(40)).images
    monkeypatch.setattr(ModelSettings, "image_dtype", lambda self, for_accelerator: "float16")
    torch.testing.assert_close(one_epoch(data, config(40)).images, (levels / 255).half())


def test_half_floats_are_for_a_gpu_alone():
    model = loader_settings(config(keys={"model.uint_io": False})).model
    assert model.image_dtype(for_accelerator=False) == "float32"
    assert model.image_dtype(for_accelerator=True) == "float16"


def test_the_renderers_agree(tmp_path, assert_renderers_agree):
    data, cfg = write_dataset(tmp_path, 8), config(90, **RECIPES["projective"])
    assert_renderers_agree(data, cfg)
