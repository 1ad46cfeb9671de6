"""A loader tries the GPU's renderer and decoder as it starts, and drops one that is wrong."""

import io
import sys

import cv2
import numpy as np
import pytest
import torch
from PIL import Image

from tests.doubles.cuda_double import kernels
from tests.helpers import assert_same, config, joined, one_epoch, recipe_of, write_dataset
from yolo_data import DataWarning, Loader, load_config
from yolo_data.batch.spec import BatchSpec
from yolo_data.config import loader_settings
from yolo_data.devices.backends import HostBackend, backend_for
from yolo_data.devices.choice import codec_remedy, gist_of
from yolo_data.pixels import gpu_decoder, gpu_trial
from yolo_data.pixels.nvidia_codec import NvidiaCodec
from yolo_data.render import TritonRenderer
from yolo_data.render.gpu_trial import renderer_trial

FLOATS = {"model.uint_io": False, "dataset.mean": [0.5], "dataset.std": [0.2]}
EVERY_STEP = {
    **dict.fromkeys(["mixup", "cutmix", "copy_paste", "cutout", "photometric", "gray"], 0.01),
    "close_mosaic": 1,
}
CONFIGS = {
    "the default": config(48),
    "the default at full size": config(640),
    "every step": config(48, {"training.epochs": 2}, **EVERY_STEP),
    "projective": config(75, degrees=180, shear=15, perspective=0.002, cutmix=0.5, hsv_h_gain=1),
    "edges on pixel centres": config(45, scale=0, translate=0, mosaic_jitter=0),
    "mirrored pastes": config(48, copy_paste=0.5, copy_paste_mode="mirror", rot90=0.5),
    "oblong and grey": config(41, {"model.image_width": 70, "model.input_channels": 1}, mixup=0.5),
    "half floats": config(48, FLOATS),
    "deep bands": config(
        33, {**FLOATS, "model.input_channels": 5, "dataset.value_range": [0, 4095]}, cutmix=0.5
    ),
    "DETR": load_config("training-detr", ["model.image_size", 64]),
}
ON_HOST = {"dataset.gpu_decode": False}


@pytest.fixture(scope="module")
def jpegs(tmp_path_factory):
    return write_dataset(tmp_path_factory.mktemp("jpegs"), 4, suffix=".jpg")


@pytest.fixture
def library():
    return pytest.importorskip("nvidia.nvimgcodec")


def trial_of(cfg, backend, is_training=True):
    spec = BatchSpec.from_settings(loader_settings(cfg), is_training, 4, True)
    return renderer_trial(TritonRenderer(spec, backend), recipe_of(cfg, is_training))


@pytest.fixture(params=["interpreter", pytest.param("cuda", marks=pytest.mark.real_gpu)])
def backend(request):
    """A backend in which the real kernels run."""
    if request.param == "cuda":
        return backend_for(torch.device("cuda", 0))
    request.getfixturevalue("interpret_triton")
    return HostBackend()


@pytest.mark.parametrize("name", CONFIGS)
def test_the_real_kernel_passes_with_room_to_spare(backend, name):
    trial = trial_of(CONFIGS[name], backend)
    assert len(trial) == len(recipe_of(CONFIGS[name]).variants)
    for agreement in trial:
        assert 1 - agreement.share_within_levels < (1 - agreement.share_required) / 2


def test_the_real_kernel_passes_in_test_mode(backend):
    assert [agreement.ok for agreement in trial_of(config(48), backend, False)] == [True]


@pytest.mark.parametrize("channels", [3, 1])
def test_the_real_decoder_passes(backend, library, channels):
    codecs = gpu_decoder.open_codecs(backend, channels, 2)[:1]
    trial = gpu_trial.decoder_trial(codecs, backend, channels)
    assert len(trial) == 8 and all(agreement.ok for agreement in trial)


def change_pixels(monkeypatch, change):
    """Make the double's kernel write `change(images)` in place of each (C, H, W) sample."""

    def draw_samples(memory, table, addresses, *arguments):
        kernels.draw_samples(memory, table, addresses, *arguments)
        like_output, width, height, channels = arguments[4:8]
        dtype = torch.empty(0, dtype=like_output.dtype).numpy().dtype
        for target in addresses.numpy()[:, 0].tolist():
            images = memory.store(target, channels * height * width * dtype.itemsize).view(dtype)
            images[:] = change(images.reshape(channels, height, width).copy()).ravel()

    monkeypatch.setitem(kernels.STAND_INS, "draw_samples", draw_samples)


def change_scene(monkeypatch, change):
    scene = kernels._scene
    monkeypatch.setattr(kernels, "_scene", lambda *arguments: change(scene(*arguments)))


def garbage(images):
    return np.frombuffer(np.random.default_rng(0).bytes(images.nbytes), images.dtype)


def shifted_by_half_a_pixel(scene):
    scene.canvas_from_pixel[..., 2] += scene.canvas_from_pixel[..., 0] / 2
    return scene


BROKEN_PIXELS = {
    "garbage": garbage,
    "swapped channels": lambda images: images[::-1],
    "one row down": lambda images: np.roll(images, 1, axis=1),
    "a blank last eighth": lambda images: images * (np.linspace(0, 8, len(images[0]))[:, None] < 7),
}
BROKEN_SCENES = {
    "half a pixel across": shifted_by_half_a_pixel,
    "no colour": lambda scene: scene._replace(gains=np.ones_like(scene.gains)),
    "no hue": lambda scene: scene._replace(gains=scene.gains * [0, 1, 1] + [1, 0, 0]),
}
SKIPPED_STEPS = {
    "mixup": lambda scene: scene._replace(mix=scene.mix * 0),
    "cutout": lambda scene: scene._replace(patches=scene.patches * 0),
    "cutmix": lambda scene: scene._replace(stencils=scene.stencils * 0),
    "copy_paste": lambda scene: scene._replace(stencils=scene.stencils * 0),
}


def assert_drawn_on_the_cpu(data, cfg, case="the recipe"):
    with pytest.warns(DataWarning) as caught, Loader(data, cfg, device="cuda") as loader:
        batch, found = joined(loader), loader.diagnostics()
    (message,) = (str(warning.message) for warning in caught)
    assert message.startswith(
        f"Batches are drawn on the CPU and copied to cuda:0, since the GPU kernel draws {case} "
        "wrongly ("
    )
    assert "\n" not in message and found.renderer == "CPU"
    expected = one_epoch(data, cfg)
    torch.testing.assert_close(batch.images, expected.images.to(batch.images.dtype))


@pytest.mark.parametrize("name", ["the default", "the default at full size", "half floats"])
@pytest.mark.parametrize("fault", ["nothing", *BROKEN_PIXELS, *BROKEN_SCENES])
def test_a_broken_kernel_is_not_used(jpegs, cuda_double, monkeypatch, name, fault):
    if fault in BROKEN_PIXELS:
        change_pixels(monkeypatch, BROKEN_PIXELS[fault])
    elif fault in BROKEN_SCENES:
        change_scene(monkeypatch, BROKEN_SCENES[fault])
    else:
        monkeypatch.setitem(kernels.STAND_INS, "draw_samples", lambda *arguments: None)
    assert_drawn_on_the_cpu(jpegs, CONFIGS[name])


@pytest.mark.parametrize("step", SKIPPED_STEPS)
def test_a_step_is_tried_however_rare_it_is(cuda_double, monkeypatch, step):
    cfg, backend = config(96, **{step: 0.001}), backend_for(torch.device("cuda", 0))
    assert trial_of(cfg, backend)[0].ok
    change_scene(monkeypatch, SKIPPED_STEPS[step])
    assert not trial_of(cfg, backend)[0].ok


def test_the_kernel_of_the_last_epochs_is_tried_too(jpegs, cuda_double, monkeypatch):
    def wrong_without_a_mosaic(scene):
        return shifted_by_half_a_pixel(scene) if scene.windows.shape[1] == 1 else scene

    change_scene(monkeypatch, wrong_without_a_mosaic)
    cfg = config(48, {"training.epochs": 2}, close_mosaic=1)
    assert_drawn_on_the_cpu(jpegs, cfg, "the recipe of the last epochs")


@pytest.mark.parametrize("size", [32, 640])
def test_a_kernel_that_rounds_differently_is_used(jpegs, cuda_double, monkeypatch, size):
    def rounded_differently(images):
        noise = np.random.default_rng(0).integers(-2, 3, images.shape)
        images = (images + noise).clip(0, 255)
        images[:, size // 2] = 114  # A row that falls on the other side of a cell's edge.
        return images

    change_pixels(monkeypatch, rounded_differently)
    with Loader(jpegs, config(size, ON_HOST), device="cuda") as loader:
        assert loader.diagnostics().renderer == "Triton"


def test_a_t4_draws_its_own_batches(jpegs, cuda_double):
    cuda_double.capability = (7, 5)
    with Loader(jpegs, config(32, ON_HOST), device="cuda") as loader:
        assert loader.diagnostics().renderer == "Triton"


def change_decoded(monkeypatch, change):
    """Make the codec write `change(rgb, image)`, given the (H, W, 3) pixels and Pillow's image."""

    def decode(codec, files, targets):
        is_decoded = original(codec, files, targets)
        for file, target in zip(files, targets):
            image = Image.open(io.BytesIO(file.tobytes()))
            shape = (image.height, image.width, 3)
            pixels = target.span.array()[: np.prod(shape)].reshape(shape)
            pixels[...] = change(pixels.copy(), image)
        return is_decoded

    original = NvidiaCodec.decode
    monkeypatch.setattr(NvidiaCodec, "decode", decode)


def wrong_if(condition):
    return lambda rgb, image: np.roll(rgb, 1, axis=1) if condition(image) else rgb


def without_the_last_odd_column(rgb, image):
    rgb[:, image.width // 2 * 2 :] = 0
    return rgb


BROKEN_CODECS = {
    "nothing": (lambda rgb, image: rgb * 0, ""),
    "garbage": (lambda rgb, image: garbage(rgb).reshape(rgb.shape), ""),
    "swapped channels": (lambda rgb, image: rgb[..., ::-1], ""),
    "no colour": (lambda rgb, image: np.array(image.convert("L"))[..., None], ""),
    "one row down": (lambda rgb, image: np.roll(rgb, 1, axis=0), ""),
    "odd widths": (without_the_last_odd_column, ""),
    "4:2:0": (wrong_if(lambda image: image.layer[0][1:3] == (2, 2)), ""),
    "4:2:2": (wrong_if(lambda image: image.layer[0][1:3] == (2, 1)), "a 4:2:2 JPEG"),
    "grey": (wrong_if(lambda image: image.mode == "L"), "a grey JPEG"),
    "progressive": (wrong_if(lambda image: "progressive" in image.info), "a progressive JPEG"),
}


def assert_decoded_on_the_host(data, case):
    with pytest.warns(DataWarning) as caught, Loader(data, config(), device="cuda") as loader:
        batch, found = joined(loader), loader.diagnostics()
    (message,) = (str(warning.message) for warning in caught)
    assert message.startswith(f"Images are decoded on the host, since the GPU decodes {case}")
    assert (found.renderer, found.gpu_decoded_share) == ("Triton", 0)
    assert_same(batch, one_epoch(data, config(keys=ON_HOST), "cuda"))


@pytest.mark.parametrize("fault", BROKEN_CODECS)
def test_a_broken_codec_is_not_used(jpegs, cuda_double, library, monkeypatch, fault):
    change, case = BROKEN_CODECS[fault]
    change_decoded(monkeypatch, change)
    assert_decoded_on_the_host(jpegs, case)


def test_a_decoder_that_turns_the_wrong_way_is_not_used(jpegs, cuda_double, library, monkeypatch):
    monkeypatch.setattr(gpu_decoder, "_TURNS", gpu_decoder._TURNS[[0, 1, 2, 3, 4, 5, 8, 7, 8]])
    assert_decoded_on_the_host(jpegs, "a turned JPEG")


def test_a_decoder_that_shrinks_coarsely_is_not_used(jpegs, cuda_double, library, monkeypatch):
    monkeypatch.setattr(cv2, "INTER_AREA", cv2.INTER_NEAREST)  # Only the double's kernel uses it.
    assert_decoded_on_the_host(jpegs, "a shrunk")


@pytest.mark.parametrize("siting", ["centred", "at the first pixel"])
def test_a_codec_that_repeats_chroma_and_rounds_differently_is_used(
    jpegs, cuda_double, library, monkeypatch, siting
):
    def with_repeated_chroma(rgb, image):
        (across, down), (height, width, _) = image.layer[0][1:3], rgb.shape
        ycc = cv2.cvtColor(rgb.astype(np.float32) / 255, cv2.COLOR_RGB2YCrCb)
        chroma = ycc[..., 1:]
        if siting == "centred":
            chroma = cv2.blur(chroma, (across, down), anchor=(0, 0))
        repeated = chroma[::down, ::across].repeat(down, axis=0).repeat(across, axis=1)
        ycc[..., 1:] = repeated[:height, :width]
        noise = np.random.default_rng(0).integers(-3, 4, rgb.shape)
        return (cv2.cvtColor(ycc, cv2.COLOR_YCrCb2RGB) * 255 + noise).round().clip(0, 255)

    change_decoded(monkeypatch, with_repeated_chroma)
    with Loader(jpegs, config(), device="cuda") as loader:
        found = loader.diagnostics()
    assert found.decoder == "nvImageCodec"
    assert max(trial.largest_difference for trial in found.trials) > 3


def test_a_kind_that_the_codec_refuses_is_no_fault(jpegs, cuda_double, library, monkeypatch):
    def baseline_only(codec, files, targets):
        images = (Image.open(io.BytesIO(file.tobytes())) for file in files)
        return decode(codec, files, targets) & ["progressive" not in each.info for each in images]

    decode = NvidiaCodec.decode
    monkeypatch.setattr(NvidiaCodec, "decode", baseline_only)
    with Loader(jpegs, config(), device="cuda") as loader:
        found = loader.diagnostics()
    assert found.decoder == "nvImageCodec"
    assert "a progressive JPEG" not in [trial.case for trial in found.trials]


@pytest.mark.gpu
@pytest.mark.parametrize(("cuda", "extra"), [("12.8", "gpu-cu12"), ("13.0", "gpu")])
def test_the_missing_extra_is_named_though_torch_installs_the_package_nvidia(
    jpegs, monkeypatch, tmp_path, cuda, extra
):
    nvidia = pytest.importorskip("nvidia")
    monkeypatch.setattr(nvidia, "__path__", [str(tmp_path)])
    monkeypatch.delattr(nvidia, "nvimgcodec", raising=False)
    monkeypatch.delitem(sys.modules, "nvidia.nvimgcodec", raising=False)
    monkeypatch.setattr(torch.version, "cuda", cuda)
    with pytest.warns(DataWarning, match=rf"is not installed.*'yolo_data\[{extra}\]'"):
        batch = one_epoch(jpegs, config(), "cuda")
    assert_same(batch, one_epoch(jpegs, config(keys=ON_HOST), "cuda"))


@pytest.mark.parametrize(("cuda", "python"), [("11.8", (3, 11)), ("13.0", (3, 15))])
def test_an_extra_that_would_install_nothing_is_not_offered(monkeypatch, cuda, python):
    with monkeypatch.context() as patch:
        patch.setattr(torch.version, "cuda", cuda)
        patch.setattr(sys, "version_info", python)
        remedy = codec_remedy()
    assert "pip install" not in remedy


def test_an_errors_gist_is_its_first_cause_and_names_no_user(monkeypatch):
    monkeypatch.setenv("HOME", "/home/ada")
    error = RuntimeError("at 66:41:\nsome source code")
    error.__cause__ = OSError("gcc -I/scratch/ada/env/include /home/ada failed\nand more")
    assert gist_of(error) == "gcc -I/.../include ~ failed"
