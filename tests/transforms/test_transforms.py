"""The transform classes: Graphcore's contract, its corrected faults, and the loader's geometry."""

import colorsys
import pickle
import runpy

import numpy as np
import pytest
import torch
from PIL import Image

from tests import oracle
from tests.helpers import ROOT, config, one_epoch, texture, write_dataset
from yolo_data import DataError, DataWarning, open_index, transforms
from yolo_data.transforms import (
    HSV,
    Cutout,
    HorizontalFlip,
    Mosaic,
    Pad,
    PadNumpy,
    RandomPerspective,
    ResizeImage,
    ToNumpy,
    ToTensor,
    VerticalFlip,
)

LABEL = np.array([[23, 0.77, 0.49, 0.34, 0.46]])
LABEL.flags.writeable = False
STILL = {"degrees": 0, "translate": 0, "scale": 0, "shear": 0}
KINDS = [
    (ResizeImage(50), Image.Image),
    (Pad(50), Image.Image),
    (PadNumpy(50), np.ndarray),
    (Mosaic(30, 3), Image.Image),
    (RandomPerspective(perspective=0.001), Image.Image),
    (HSV(0.5, 0.5, 0.5), Image.Image),
    (Cutout([0.25, 0.5], 0.9), np.ndarray),
    (HorizontalFlip(), Image.Image),
    (VerticalFlip(), Image.Image),
    (ToNumpy(), np.ndarray),
    (ToTensor(3, "float"), torch.Tensor),
]
each_transform = pytest.mark.parametrize(
    ("transform", "kind"), KINDS, ids=[type(transform).__name__ for transform, _ in KINDS]
)


def apply(transform, image, labels=LABEL, seed=0):
    np.random.seed(seed)
    return transform(((image, labels),) * 4 if isinstance(transform, Mosaic) else (image, labels))


def chain(pair, *steps):
    for step in steps:
        pair = step(pair)
    return pair


def read(index, number):
    return Image.open(index.path(number)), index.boxes(number)


def corners(labels, size):
    halves = labels[:, 3:] / 2
    return np.hstack([labels[:, 1:3] - halves, labels[:, 1:3] + halves]) * np.tile(size, 2)


@pytest.fixture
def fix_random(monkeypatch):
    """Return a function that fixes the next uniform random numbers."""

    def fix(*values):
        monkeypatch.setattr(np.random, "uniform", lambda low, high, size: np.reshape(values, size))

    return fix


@each_transform
def test_every_form_of_an_image_gives_the_same_result(transform, kind):
    pixels = texture(40, 30)
    expected = apply(transform, Image.fromarray(pixels))
    assert isinstance(expected[0], kind) and len(expected[1])
    reversed_view = pixels[..., ::-1].copy()[..., ::-1]
    with_alpha = Image.fromarray(pixels).convert("RGBA")
    for image in (pixels.copy(), pixels.astype(np.int64), reversed_view, with_alpha):
        result = apply(pickle.loads(pickle.dumps(transform)), image)
        assert isinstance(result[0], kind)
        np.testing.assert_array_equal(np.asarray(result[0]), np.asarray(expected[0]))
        np.testing.assert_array_equal(result[1], expected[1])


@each_transform
def test_inputs_are_left_alone_and_labels_keep_their_dtype(transform, kind):
    pixels = texture(40, 30)
    pixels.flags.writeable = False  # As LABEL is, so that a write would raise.
    for labels in (LABEL, LABEL.astype(np.float32), np.zeros((0, 5), np.float32), []):
        image, result = apply(transform, pixels, labels)
        if kind is torch.Tensor:
            assert result.dtype == torch.float32 and result.shape == (3, 5)
        else:
            assert result.dtype == np.asarray(labels).dtype and result.shape[1:] == (5,)
            assert not np.shares_memory(result, labels) and bool(len(result)) == bool(len(labels))
        assert not np.shares_memory(np.asarray(image), pixels)


@pytest.mark.parametrize("mode", ["L", "LA", "I;16", "RGB"])
def test_a_chain_of_one_channel_ends_in_one_channel(mode):
    grey = texture(40, 30)[..., 0]
    image = Image.fromarray(grey.astype(np.uint16) * 257 if mode == "I;16" else grey).convert(mode)
    cells = [ResizeImage(40)((image, LABEL))] * 4
    steps = [RandomPerspective(**STILL, border_to_remove=(0, 0)), HSV(0.5, 0.5, 0), Pad(80)]
    tensor, _ = chain(cells, Mosaic(40, 1), *steps, Cutout([], 0), ToNumpy(), ToTensor(4, "uint"))
    assert tensor.shape == (1, 80, 80)
    np.testing.assert_array_equal(tensor[0, 10:70], np.tile(grey, (2, 2)))


def test_what_graphcores_own_tests_assert():
    pixels = texture(64, 64)
    image, labels = apply(Cutout(patch_scales=[1, 1, 0.5, 0.25], obscured_pct=0.0), pixels * [0])
    assert image.dtype == np.int64 and labels.shape == (0, 5)
    assert image[image != 0].min() >= 64 and image.max() <= 190

    white = Image.new("RGB", (64, 64), "white")
    image, labels = apply(HSV(h_gain=0.5, s_gain=0.5, v_gain=0.5), white, seed=1)
    assert len(image.getcolors()) == 1 and (labels == LABEL).all()

    for flip, axis, column in ((HorizontalFlip(), 1, 1), (VerticalFlip(), 0, 2)):
        image, labels = apply(flip, Image.fromarray(pixels))
        np.testing.assert_array_equal(image, np.flip(pixels, axis))
        assert (labels == np.where(np.arange(5) == column, 1.0 - LABEL, LABEL)).all()

    image, labels = apply(ToTensor(max_bbox_per_scale=2, image_type="half"), pixels.astype(int))
    assert type(image) is type(labels) is torch.Tensor
    assert torch.equal(image, torch.tensor(pixels).permute(2, 0, 1).half() / 255)

    image, labels = apply(ResizeImage(128), Image.new("RGB", (32, 64)))
    assert image.size == (64, 128) and (labels == LABEL).all()

    image, labels = apply(Pad(128), Image.fromarray(pixels))
    border = [(32, 32), (32, 32), (0, 0)]
    np.testing.assert_array_equal(image, np.pad(pixels, border, constant_values=114))
    assert labels.tolist() == [[23, (0.77 * 64 + 32) / 128, (0.49 * 64 + 32) / 128, 0.17, 0.23]]


def test_the_plain_chain_gives_the_loaders_test_batches(tmp_path):
    data = write_dataset(tmp_path, 8, sides=(65, 180))
    batch, index = one_epoch(data, config(64), mode="test"), open_index(data)
    for number in range(8):
        steps = ResizeImage(64), Pad(64), ToNumpy(), ToTensor(300, "uint")
        image, labels = chain(read(index, number), *steps)
        assert (image.int() - batch.images[number]).abs().max() <= 1
        torch.testing.assert_close(labels, batch.labels[number], rtol=0, atol=1e-6)


@pytest.mark.parametrize("perspective", [0, 0.002])
def test_mosaic_and_warp_match_the_oracle(tmp_path, perspective):
    index = open_index(write_dataset(tmp_path, 6, sides=(65, 130)))
    strengths = {"degrees": 30, "translate": 0.3, "scale": 0.5, "shear": 10}
    strengths["perspective"] = perspective
    cfg = config(64, **strengths, mosaic_jitter=0, max_box_aspect=20, min_box_visible=0.2)
    for seed in range(12):
        ids = np.random.default_rng(seed).permutation(6)[:4]
        signed = np.random.RandomState(seed).uniform(-1, 1, 8)
        expected = oracle.Layer(index, cfg, ids, 0, np.ones(2), np.zeros(2), signed)
        np.random.seed(seed)
        cells = [ResizeImage(64)(read(index, number)) for number in ids]
        warp = RandomPerspective(**strengths, border_to_remove=[64, 64])
        image, labels = chain(cells, Mosaic(64, 3), warp)
        rows = np.column_stack([labels[:, 0], corners(labels, (64, 64))])
        np.testing.assert_allclose(rows, np.reshape(expected.boxes(), (-1, 5)), atol=1e-3)
        errors = np.abs(np.asarray(image) - expected.pixels()[0])
        assert errors.mean() < 0.5 and errors.max() < 5  # OpenCV may round to 1/32 of a pixel.


def test_degrees_are_degrees_and_the_axes_stay(fix_random):
    pixels = texture(200, 100)
    image, labels = apply(RandomPerspective(**STILL, border_to_remove=(20, 60)), pixels)
    np.testing.assert_array_equal(image, pixels[10:90, 30:170])
    np.testing.assert_allclose(corners(labels, (140, 80)), [[90, 16, 140, 62]])
    fix_random(0, 0, 1, 0, 0, 0, 0, 0)
    image, labels = apply(RandomPerspective(**{**STILL, "degrees": 90}), pixels[:, :100])
    np.testing.assert_array_equal(image, np.rot90(pixels[:, :100]))
    np.testing.assert_allclose(labels, [[23, 0.49, 0.23, 0.46, 0.34]])


def test_perspective_moves_the_box_with_its_object(fix_random):
    pixels = np.zeros((200, 200), np.uint8)
    pixels[120:160, 120:160] = 255
    fix_random(1, 1, 0, 0, 0, 0, 0, 0)
    warp = RandomPerspective(**STILL, perspective=0.001)
    image, labels = apply(warp, pixels, [[0, 0.7, 0.7, 0.2, 0.2]])
    painted = Image.fromarray(np.asarray(image) > 127).getbbox()
    np.testing.assert_allclose(corners(labels, (200, 200))[0], painted, atol=1)
    assert painted[2] < 157


def test_what_lies_behind_the_viewer_is_not_drawn(fix_random):
    pixels = np.zeros((100, 100), np.uint8)
    pixels[:, :25] = 255  # Its depth is negative.
    fix_random(1, 0, 0, 0, 0, 0, 0, 0)
    warp = RandomPerspective(**STILL, perspective=0.1)
    image, labels = apply(warp, pixels, [[0, 0.125, 0.5, 0.25, 1]])
    assert image.getextrema() == (0, 114) and not len(labels)


def test_box_candidates_applies_each_limit():
    before = np.array([[0, 0, 10, 10]] * 4 + [[0, 0, 3, 3]], float).T
    after = np.array([[0, 0, 5, 5], [0, 0, 2, 30], [0, 0, 60, 3], [0, 0, 4, 5], [0, 0, 3, 3]]).T
    assert RandomPerspective().box_candidates(before, after).tolist() == [1, 0, 0, 0, 1]
    assert RandomPerspective().box_candidates(before, after, 1, 21, 0.1).all()


def test_mosaic_cuts_overflow_from_pixels_and_boxes_alike():
    wide, small = texture(48, 20), texture(10, 12, 1)
    rows = np.array([[1, 0.5, 0.5, 1, 1], [2, 0.1, 0.5, 0.1, 0.5]], np.float32)
    image, labels = Mosaic(32, 3)(((wide, rows), (wide, rows), (small, []), (small, rows[:1])))
    expected = np.full((64, 64, 3), 114)
    expected[12:32] = np.hstack([wide[:, 16:], wide[:, :32]])
    expected[32:44, 22:42] = np.hstack([small, small])
    np.testing.assert_array_equal(image, expected)
    assert labels[:, 0].tolist() == [1, 1, 2, 1] and labels.dtype == np.float32
    boxes = [[0, 12, 32, 32], [32, 12, 64, 32], [34.4, 17, 39.2, 27], [32, 32, 42, 44]]
    np.testing.assert_allclose(corners(labels, (64, 64)), boxes, atol=1e-4)


def test_hsv_matches_colorsys_and_zero_gains_change_nothing(fix_random):
    colours = np.random.default_rng(0).integers(0, 256, (40, 50, 3), np.uint8)
    colours[0, :4] = [255, 0, 255], [0, 0, 0], [255, 255, 255], [255, 0, 1]
    np.testing.assert_array_equal(apply(HSV(0, 0, 0), colours)[0], colours)
    for signs in ([1, -1, 1], [-1, 1, -1]):
        fix_random(*signs)
        factors = 1 + np.multiply(signs, [0.5, 0.7, 0.4])
        hsv = [colorsys.rgb_to_hsv(*pixel) * factors for pixel in colours.reshape(-1, 3) / 255]
        expected = [colorsys.hsv_to_rgb(h % 1, min(s, 1), min(v, 1)) for h, s, v in hsv]
        result = np.reshape(apply(HSV(0.5, 0.7, 0.4), colours)[0], (-1, 3))
        np.testing.assert_allclose(result, np.multiply(expected, 255), atol=0.51)
        grey = apply(HSV(0.5, 0.7, 0.4), colours[..., 0])[0]
        np.testing.assert_allclose(grey, (colours[..., 0] * factors[2]).clip(0, 255), atol=0.51)


def test_cutout_removes_just_the_boxes_that_a_large_patch_hides():
    cells = [(x, y) for x in range(0, 60, 10) for y in range(0, 40, 10)]
    rows = np.array(
        [[i, (x + 5) / 60, (y + 5) / 40, 1 / 6, 1 / 4] for i, (x, y) in enumerate(cells)]
    )
    removed = 0
    for seed in range(20):
        pixels = np.zeros((40, 60, 3), np.uint8)
        image, labels = apply(Cutout([0.8, 0.02], 0.605), pixels, rows, seed)
        assert image is pixels and pixels.any()
        shares = np.array([(pixels[y : y + 10, x : x + 10] > 0).mean() for x, y in cells])
        np.testing.assert_array_equal(labels, rows[shares < 0.605])
        removed += len(rows) - len(labels)
        assert len(apply(Cutout([0.8], 0.1, scaled_threshold=0.8), pixels, rows, seed)[1]) == 24
    assert removed > 20


def test_resizing_rounds_filters_and_keeps_a_pixel():
    assert apply(ResizeImage(896), Image.new("RGB", (612, 612)))[0].size == (896, 896)
    assert apply(ResizeImage(64), Image.new("RGB", (1000, 5)))[0].size == (64, 1)
    stripes = np.tile(np.uint8([0, 200]), (8, 4))
    assert apply(ResizeImage(4), stripes)[0].getextrema() == (100, 100)


def test_too_many_boxes_lose_the_smallest_with_one_warning():
    rows = np.array([[number, 0.5, 0.5, side, side] for number, side in enumerate([0.3, 0.1, 0.5])])
    to_tensor = ToTensor(2, "uint")
    with pytest.warns(DataWarning, match="lost its 1 smallest boxes"):
        assert apply(to_tensor, texture(8, 8), rows)[1][:, 0].tolist() == [0, 2]
    apply(to_tensor, texture(8, 8), rows)
    assert to_tensor.boxes_cut == 2


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: apply(Pad(32), texture(40, 30)), r"40 x 30 .* Apply ResizeImage\(32\)"),
        (lambda: Pad(64)(texture(40, 30)), r"one \(image, labels\) pair, not ndarray"),
        (lambda: apply(Pad(64), "a.jpg"), "must be a PIL image.* not str"),
        (lambda: apply(Pad(64), np.zeros((3, 8, 8), np.uint8)), r"not ndarray of shape \(3, 8"),
        (lambda: apply(Pad(64), np.ones((8, 8, 3))), "from 0 to 255, not float64"),
        (lambda: apply(Pad(64), np.full((8, 8), 256)), "from 0 to 255, not int64 from 256"),
        (lambda: apply(ToNumpy(), texture(8, 8), np.ones((5, 6))), r"must be \(n, 5\)"),
        (lambda: apply(ToNumpy(), texture(8, 8), None), r"must be \(n, 5\).* NoneType"),
        (lambda: Mosaic(8, 3)((texture(8, 8), LABEL)), "four"),
        (lambda: Mosaic(8, 2), "1 or 3"),
        (lambda: ResizeImage(0), "image_size"),
        (lambda: RandomPerspective(scale=1), "scale .* below 1"),
        (lambda: RandomPerspective(border_to_remove=4), r"\(height, width\)"),
        (lambda: apply(RandomPerspective(border_to_remove=(8, 0)), texture(9, 8)), "nothing"),
        (lambda: HSV(0.1, "0.1", 0.1), "s_gain"),
        (lambda: Cutout(0.5, 0.6), "list of numbers"),
    ],
)
def test_bad_input_is_named(call, message):
    with pytest.raises(DataError, match=message):
        call()


def test_graphcores_module_gives_every_class():
    names = runpy.run_path(str(ROOT / "utils/preprocessing.py"))
    assert all(names[type(transform).__name__] is type(transform) for transform, _ in KINDS)
    assert len(transforms.__all__) == len(KINDS)


def test_mosaic_drops_a_box_whose_sides_are_negative():
    pair = (np.zeros((20, 20, 3), np.uint8), [[1, 0.5, 0.5, -0.2, -0.2], [2, 0.5, 0.5, 0.2, 0.2]])
    assert Mosaic(20, 3)([pair] * 4)[1][:, 0].tolist() == [2] * 4


@each_transform
def test_a_pil_image_is_left_alone_and_its_tags_stay_behind(transform, kind):
    image = Image.fromarray(texture(40, 30))
    image.info["comment"] = b"of the original"
    result, _ = apply(transform, image)
    assert result is not image and not getattr(result, "info", None)
    np.testing.assert_array_equal(np.asarray(image), texture(40, 30))
