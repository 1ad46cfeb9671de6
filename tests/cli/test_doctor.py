"""`yolo-data doctor`, and what `bench` says of the path that it timed."""

import json
import os
import shutil
import sys
import threading

import numpy as np
import pytest
import torch

from tests.doubles.cuda_double import kernels
from tests.helpers import loader_threads, write, write_dataset
from yolo_data.cli import bench, main
from yolo_data.engine import assembly
from yolo_data.pixels import gpu_decoder
from yolo_data.pixels.gpu_decoder import GpuDecoder
from yolo_data.pixels.nvidia_codec import NvidiaCodec

SMALL = ("model.image_size", "48")


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    return str(write_dataset(tmp_path_factory.mktemp("data"), 12, suffix=".jpg"))


@pytest.fixture
def doctor(data, capsys):
    """Return the status, the JSON and the text."""

    def run(*options):
        outputs = []
        for form in (["--json"], []):
            status = main(["doctor", data, *options, *form, *SMALL])
            outputs.append(capsys.readouterr().out)
        report = json.loads(outputs[0])
        assert (report["version"], report["ok"]) == (1, status == 0)
        return status, report, outputs[1]

    return run


def verdicts(report):
    return {each["part"]: each["ok"] for each in report["comparisons"]}


def test_without_a_dataset_it_uses_synthetic_images(capsys):
    assert main(["doctor", "--device", "cpu"]) == 0
    output, errors = capsys.readouterr()
    assert "Renderer: CPU, since" in output and "simplejpeg" in output and "32 images" in errors


@pytest.mark.parametrize(
    ("has_driver", "cuda", "words"),
    [
        (False, "13.0", "no NVIDIA GPU"),
        (True, None, "torch with CUDA"),
        (True, "13.0", "nvidia-smi"),
    ],
)
def test_it_says_why_torch_finds_no_gpu(doctor, monkeypatch, has_driver, cuda, words):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    monkeypatch.setattr(torch.backends.mps, "is_available", lambda: False)
    monkeypatch.setattr(shutil, "which", lambda name: name if has_driver else None)
    monkeypatch.setattr(torch.version, "cuda", cuda)
    status, report, text = doctor()
    assert status == 0 and words in text and not report["comparisons"]


@pytest.mark.gpu
@pytest.mark.parametrize(
    "keys", [(), ("model.uint_io", "false", "dataset.std", "[0.05]"), ("model.mode", "test")]
)
def test_a_sound_gpu_passes(doctor, keys):
    pytest.importorskip("nvidia.nvimgcodec")
    status, report, text = doctor(*keys)
    assert (report["renderer"]["name"], report["decoder"]["name"]) == ("Triton", "nvImageCodec")
    assert status == 0 and verdicts(report) == {"renderer": True, "decoder": True}
    assert "same batches as the CPU" in text
    passed = [each["part"] for each in report["trials"] if each["ok"]]
    assert passed == ["renderer", *["decoder"] * 8]
    assert text.count("\nTrial: ") == 9


def test_the_report_describes_the_machine_and_not_its_user(
    doctor, data, cuda_double, monkeypatch, tmp_path
):
    def fail(*arguments):
        raise RuntimeError(f"cannot write to {tmp_path}/ada/.triton/kernel.so")

    write(tmp_path / "nvidia-smi", "#!/bin/sh\necho 580.65.06; echo 580.65.06").chmod(0o755)
    monkeypatch.setenv("PATH", str(tmp_path), prepend=os.pathsep)
    monkeypatch.setitem(kernels.STAND_INS, "draw_samples", fail)
    _, report, text = doctor()
    assert report["gpu"]["driver"] == "580.65.06"
    for words in ("capability 9.0", "driver 580.65.06", "torch 2", "3x48x48 uint8", "kernel.so"):
        assert words in text
    assert "ada" not in text and data not in text


def test_it_names_the_package_that_would_decode_on_the_gpu(doctor, cuda_double, monkeypatch):
    monkeypatch.setitem(sys.modules, "nvidia.nvimgcodec", None)
    monkeypatch.setattr(torch.version, "cuda", "12.8")
    status, report, text = doctor()
    assert status == 0 and verdicts(report) == {"renderer": True}
    assert "pip install 'yolo_data[gpu-cu12]'" in text


def test_it_offers_no_nvidia_package_for_amds_gpus(doctor, cuda_double, monkeypatch):
    monkeypatch.setitem(sys.modules, "nvidia.nvimgcodec", None)
    monkeypatch.setattr(torch.version, "cuda", None)
    assert doctor()[1]["decoder"]["remedy"] is None


@pytest.mark.gpu
def test_it_says_when_the_cpu_was_asked_for(doctor):
    assert doctor("--device", "cpu")[1]["renderer"]["reason"] == "the device is the CPU"


def test_it_says_what_the_kernel_lacks_and_checks_the_copies(doctor, cuda_double):
    cuda_double.triton_starts = False
    status, report, _ = doctor()
    assert status == 0 and verdicts(report) == {"renderer": True}
    assert report["renderer"]["name"] == "CPU" and "C compiler" in report["renderer"]["remedy"]


def test_a_kernel_that_is_half_a_pixel_off_fails(doctor, cuda_double, monkeypatch):
    def shifted(*arguments):
        drawn = scene(*arguments)
        drawn.source_from_canvas[..., 2] += 0.5
        return drawn

    scene = kernels._scene
    monkeypatch.setattr(kernels, "_scene", shifted)
    status, report, text = doctor()
    assert status == 1 and "renderer FAILS on the recipe" in text and "leave that step" in text
    assert report["renderer"]["name"] == "CPU" and verdicts(report) == {"renderer": True}


def test_a_decoder_that_mirrors_images_fails(doctor, cuda_double, monkeypatch):
    pytest.importorskip("nvidia.nvimgcodec")
    monkeypatch.setattr(gpu_decoder, "_TURNS", gpu_decoder._TURNS[[2] * 9])
    status, report, text = doctor()
    assert status == 1 and "decoder FAILS on a grey JPEG" in text and "leave that step" in text
    assert report["decoder"]["name"] == "simplejpeg and OpenCV"

    monkeypatch.setattr(assembly, "decoder_trial", lambda *_: [])  # As if only real files show it.
    status, report, text = doctor()
    assert status == 1 and verdicts(report) == {"renderer": True, "decoder": False}
    assert "dataset.gpu_decode to false" in text


def test_a_decoder_that_leaves_all_to_the_host_does_not_pass(doctor, cuda_double, monkeypatch):
    pytest.importorskip("nvidia.nvimgcodec")
    monkeypatch.setattr(GpuDecoder, "decode", lambda self, ids, *_: np.zeros(len(ids), bool))
    status, report, text = doctor()
    assert status == 1 and not verdicts(report)["decoder"] and "decoded 0% of the files" in text


def benched(capsys, data, *options):
    assert main(["bench", data, "--json", *options, *SMALL]) == 0
    return json.loads(capsys.readouterr().out)


def test_bench_outlasts_the_head_start_unless_it_is_told_the_epochs(data, capsys, monkeypatch):
    monkeypatch.setattr(bench, "_LEAST_SECONDS", 0)
    report = benched(capsys, data, "--device", "cpu")
    assert report["head_start_share"] <= 0.05 and report["stage_shares"]["decode"] > 0
    assert main(["bench", data, "--epochs", "2", *SMALL]) == 0
    assert "Caution:     Up to 100%" in capsys.readouterr().out


@pytest.mark.gpu
@pytest.mark.filterwarnings("ignore:nvImageCodec failed")
@pytest.mark.parametrize(("step", "decoder"), [(1, "nvImageCodec"), (4, "simplejpeg and OpenCV")])
def test_bench_reports_the_share_that_the_gpu_decodes(data, capsys, monkeypatch, step, decoder):
    def refusing(codec, files, targets):
        is_trial = threading.current_thread() not in loader_threads()
        return decode(codec, files, targets) & (is_trial | (np.arange(len(files)) % step == 0))

    pytest.importorskip("nvidia.nvimgcodec")
    decode = NvidiaCodec.decode
    monkeypatch.setattr(NvidiaCodec, "decode", refusing)
    report = benched(capsys, data, "--epochs", "1", "--mode", "test")
    assert (report["renderer"], report["decoder"]) == ("Triton", decoder)
    assert report["gpu_decoded_share"] == 1 / step


@pytest.mark.gpu
def test_it_compares_a_tasks_field_too(capsys):
    assert main(["doctor", "dataset.task", "segment", "dataset.gpu_decode", "false", *SMALL]) == 0
    assert "Labels are identical" in capsys.readouterr().out
