"""The fast paths of a batch's methods, against plain torch and pycocotools."""

import numpy as np
import pytest
import torch
from PIL import Image, ImageChops, ImageDraw, ImageFilter, ImageFont
from torch.nn.functional import grid_sample

from tests.helpers import texture
from yolo_data.batch.batch import make_batch
from yolo_data.batch.drawing import _tint
from yolo_data.batch.fields import BatchInfo
from yolo_data.detect.evaluation.shapes import encode_mask, masks_on_originals
from yolo_data.imaging.overlays import colour_of, write_name
from yolo_data.layout.letterbox import fitted_wh
from yolo_data.layout.levels import ImageForm

DEVICES = ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)]
SIZES = [(500, 375), (21, 64), (40, 40), (1, 300), (96, 33)]
NORMALISED = ImageForm(mean=(0.4, 0.5, 0.6), std=(0.2, 0.3, 0.25))


def batch_with(images, sizes=SIZES, form=None, is_training=False, counts=None, **task):
    labels = torch.zeros(len(sizes), 6, 5)
    for rows, count in zip(labels, counts or [0] * len(sizes)):
        rows[:count] = torch.tensor([1, 0.5, 0.5, 0.2, 0.2])
    fields = {"images": images, "labels": labels, "sizes": torch.tensor(sizes)}
    fields.update(indices=torch.arange(len(sizes)), **task)
    return make_batch(fields, BatchInfo(is_training, form or ImageForm()))


def pictures(width, height, count=None):
    arrays = np.stack([texture(width, height, seed) for seed in range(count or len(SIZES))])
    return torch.from_numpy(arrays).permute(0, 3, 1, 2).contiguous()


def window_of(size, width, height):
    w, h = fitted_wh(np.array(size), (width, height)).tolist()
    return (width - w) // 2, (height - h) // 2, w, h


def blobs(count, height, width, seed=0):
    """Return probabilities that are above a half in some patches of a rectangle, or of all."""
    rng = np.random.default_rng(seed)
    masks = np.zeros((count, height, width), np.float32)
    for number, mask in enumerate(masks[1:]):
        top, left = rng.integers([height, width]) if number else (0, 0)
        bottom, right = rng.integers([top, left], [height, width]) if number else mask.shape
        window = np.s_[top : bottom + 1, left : right + 1]
        mask[window] = texture(width, height, number)[..., 0][window] / 255
    return torch.from_numpy(masks)


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("width", [48, 37, 2])  # The rows of an odd width are not aligned.
@pytest.mark.parametrize("kind", ["levels", "floats", "halves", "channels_last"])
def test_the_adapters_give_the_floats_that_plain_torch_gives(device, width, kind):
    levels = pictures(width, 30)
    images, form = levels, None
    floats = fractions = levels / 255
    if kind in ("floats", "halves"):
        mean, std = (torch.tensor(values)[:, None, None] for values in NORMALISED[1:])
        images = (levels / 40 - 3).to(torch.float32 if kind == "floats" else torch.float16)
        floats, form = images.float(), NORMALISED
        fractions = (floats * std + mean).clamp(0, 1)
    elif kind == "channels_last":
        images = levels.contiguous(memory_format=torch.channels_last)

    whole = batch_with(images, form=form, is_training=True).to(device)
    assert torch.equal(whole.to_transformers()["pixel_values"].cpu(), floats)
    assert whole.to_transformers()["pixel_mask"].all()
    # A GPU may divide by multiplying, which changes the last bit.
    tolerance = {"rtol": 0, "atol": 0 if device == "cpu" else 1e-7}
    torch.testing.assert_close(torch.stack(whole.to_torchvision()[0]).cpu(), fractions, **tolerance)

    moved, is_inside = torch.zeros_like(floats), torch.zeros_like(floats[:, 0], dtype=torch.int64)
    for place, size in enumerate(SIZES):
        x, y, w, h = window_of(size, width, 30)
        moved[place, :, :h, :w] = floats[place, :, y : y + h, x : x + w]
        is_inside[place, :h, :w] = 1
    inputs = batch_with(images, form=form).to(device).to_transformers()  # In memory that was used.
    torch.testing.assert_close(inputs["pixel_values"].cpu(), moved, **tolerance)
    torch.testing.assert_close(inputs["pixel_mask"].cpu(), is_inside)


def test_a_result_is_reused_only_once_no_part_of_it_is_kept():
    first, second = batch_with(pictures(48, 30)), batch_with(255 - pictures(48, 30), SIZES[::-1])
    kept = [first.to_torchvision()[0][1], first.to_transformers()["pixel_mask"][1].numpy()]
    before = [kept[0].clone(), kept[1].copy()]
    addresses = set()
    for _ in range(3):
        addresses.add(second.to_torchvision()[0][0].data_ptr())
        second.to_transformers()
    assert torch.equal(kept[0], before[0]) and np.array_equal(kept[1], before[1])
    assert len(addresses) == 1


def test_gradients_reach_the_images_through_the_adapters():
    images = (pictures(48, 30) / 255).requires_grad_()
    inputs = batch_with(images).to_transformers()
    inputs["pixel_values"].sum().backward()
    assert images.grad.sum() == 3 * inputs["pixel_mask"].sum()


def test_a_batch_with_fewer_sizes_than_images_is_not_read_out_of_bounds():
    inputs = batch_with(pictures(48, 30), SIZES[:2]).to_transformers()
    assert inputs["pixel_values"][:2].any() and not inputs["pixel_values"][2:].any()


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("layout", ["overlap", "planes"])
@pytest.mark.parametrize("ratio", [1, 3, 4])
def test_each_row_gets_its_mask_in_either_layout(device, layout, ratio):
    counts, shape = [6, 0, 2, 3, 1], (24 // ratio, 36 // ratio)
    planes = torch.stack([blobs(6, *shape, seed) > 0.5 for seed in range(len(counts))])
    for sample, count in zip(planes, counts):
        sample[count:] = False
    masks = planes.byte()
    if layout == "overlap":
        masks = (planes * torch.arange(1, 7)[:, None, None]).amax(1).short()
        planes = torch.stack([masks == number for number in range(1, 7)], 1)
    batch = batch_with(pictures(36, 24), counts=counts, masks=masks).to(device)
    assert planes.any() and torch.equal(batch.instance_masks().cpu(), planes)
    for target, sample, count in zip(batch.to_torchvision()[1], planes, counts):
        large = sample[:count].repeat_interleave(ratio, 1).repeat_interleave(ratio, 2)
        torch.testing.assert_close(target["masks"].cpu(), large.byte())


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("dtype", [torch.bool, torch.uint8, torch.float32, torch.float16])
@pytest.mark.parametrize("shape", [(48, 64), (12, 16), (31, 7), (1, 1)])
def test_masks_reach_the_original_as_grid_sample_puts_them(device, dtype, shape):
    sizes = [*SIZES, (32, 24), (48, 36)]  # In these, many pixels lie just on a mask's edge.
    given = [blobs(5, *shape, seed) for seed in range(len(sizes))]
    given = [(masks if dtype.is_floating_point else masks > 0.5).to(dtype) for masks in given]
    field = torch.zeros(len(sizes), 12, 16, dtype=torch.int16)
    batch = batch_with(pictures(64, 48, len(sizes)), sizes, masks=field).to(device)
    results = batch.masks_to_original([masks.to(device) for masks in given])
    for masks, result, (width, height) in zip(given, results, sizes):
        x, y, w, h = window_of((width, height), 64, 48)
        xs = (x + (torch.arange(width) + 0.5) * (w / width)) * 2 / 64 - 1
        ys = (y + (torch.arange(height) + 0.5) * (h / height)) * 2 / 48 - 1
        grid = torch.stack(torch.meshgrid(xs, ys, indexing="xy"), -1)[None]
        (levels,) = grid_sample(masks[None].float(), grid, "bilinear", "border", False)
        assert result.dtype == torch.bool and result.shape == levels.shape
        # The last bit depends on whether torch was built to fuse a multiplication and an addition.
        assert ((levels[result.cpu() != (levels > 0.5)] - 0.5).abs() < 1e-5).all()
    assert [len(masks) for masks in batch.masks_to_original()] == [0] * len(sizes)


@pytest.mark.parametrize("shape", [(1, 1), (1, 9), (9, 1), (2, 2), (23, 40)])
def test_runs_are_those_that_pycocotools_finds(shape):
    tools, rng = pytest.importorskip("pycocotools.mask"), np.random.default_rng(0)
    speckled = [rng.random(shape) < share for share in (0.02, 0.5, 0.98, 1) for _ in range(5)]
    for mask in [*speckled, *(blobs(20, *shape) > 0.5).numpy()]:
        runs = tools.encode(np.asfortranarray(mask, np.uint8))
        assert encode_mask(mask) == {"size": runs["size"], "counts": runs["counts"].decode()}


@pytest.mark.parametrize("shape", [(48, 64), (12, 16), (16, 64)])
def test_a_tint_is_that_of_the_whole_mask(shape):
    for mask in (blobs(12, *shape) > 0.4).numpy():
        picture, expected = (Image.fromarray(texture(64, 48)) for _ in range(2))
        _tint(picture, mask, (255, 0, 80))
        whole = Image.fromarray(mask * np.uint8(255)).resize((64, 48), Image.Resampling.NEAREST)
        inner = whole.filter(ImageFilter.MinFilter(3)).point(lambda level: 150 if level else 0)
        expected.paste((255, 0, 80), mask=ImageChops.subtract(whole, inner))
        assert np.array_equal(picture, expected)


@pytest.mark.parametrize(("left", "top"), [(20, 30), (-5, 2), (90, 47)])
def test_a_name_stands_above_its_place_and_within_the_picture(left, top):
    picture, expected = (Image.fromarray(texture(96, 48)) for _ in range(2))
    write_name(picture, left, top, "puppy", 3)
    canvas, font = ImageDraw.Draw(expected), ImageFont.load_default(10)
    _, _, width, height = canvas.textbbox((0, 0), " puppy ", font)
    x, y = max(min(left, 96 - width), 0), max(top - height - 2, 0)
    canvas.rectangle((x, y, x + width, y + height + 2), colour_of(3))
    canvas.text((x, y), " puppy ", "black", font)
    assert np.array_equal(picture, expected)


def test_a_model_may_find_masks_on_a_filler():
    masks = torch.ones(2, 1, 8, 8)
    batch = batch_with(pictures(32, 32, 2), [(4, 4), (0, 0)], masks=masks.byte())
    (real,), (filler,) = masks_on_originals(batch, masks, [1, 1])
    assert (real["size"], filler["size"]) == ([4, 4], [0, 0])


@pytest.mark.parametrize("shape", [(1, 0, 8), (1, 8, 0)])
def test_a_mask_without_pixels_is_not_read_out_of_bounds(shape):
    batch = batch_with(pictures(32, 32, 1), [(4, 4)], masks=torch.ones(1, 8, 8).byte())
    with pytest.raises(ValueError, match="at least one pixel"):
        batch.masks_to_original([torch.ones(shape)])
    assert batch.masks_to_original([torch.ones(0, 0, 0)])[0].shape == (0, 4, 4)
