"""Checkpoints on a torch whose own guard is flawed, and pictures that are programs."""

import os
import pickle
import zipfile

import pytest
import torch
from PIL import UnidentifiedImageError

from yolo_data import DataError
from yolo_data.detect.yolov4 import checkpoint
from yolo_data.detect.yolov4.tensor_files import load_tensors
from yolo_data.multimodal.captions.images import get_image

each_format = pytest.mark.parametrize("is_zip", [True, False])


class Call:
    def __init__(self, function, *arguments):
        self.call = function, arguments

    def __reduce__(self):
        return self.call


@pytest.fixture
def flawed_torch(monkeypatch):
    monkeypatch.setattr(checkpoint, "_FIRST_SAFE_TORCH", "999")
    monkeypatch.setattr(torch, "load", None)


@each_format
def test_tensors_are_read_as_they_were_saved(tmp_path, is_zip, flawed_torch):
    saved = torch.nn.Sequential(torch.nn.Conv2d(3, 4, 3), torch.nn.BatchNorm2d(4)).state_dict()
    table = torch.randn(5, 7)
    saved.update(turned=table.T, part=table[1::2, 2:], empty=table[:0], none=torch.empty(0, 3))
    saved.update(parameter=torch.nn.Parameter(table), repeated=table[0].expand(4, 7))
    for dtype in (torch.half, torch.bfloat16, torch.double, torch.uint8, torch.bool):
        saved[str(dtype)] = (table.abs() * 9).to(dtype)
    torch.save(saved, tmp_path / "a.pt", _use_new_zipfile_serialization=is_zip)
    loaded, _ = checkpoint._read(str(tmp_path / "a.pt"))
    assert list(loaded) == list(saved)
    for name, tensor in saved.items():
        assert loaded[name].dtype == tensor.dtype and loaded[name].equal(tensor), name


@each_format
def test_any_other_object_is_refused_and_runs_nothing(tmp_path, is_zip, flawed_torch):
    file = tmp_path / "a.pt"
    content = {"a": torch.ones(3), "b": Call(os.mkdir, str(tmp_path / "ran"))}
    torch.save(content, file, _use_new_zipfile_serialization=is_zip)
    with pytest.raises(DataError, match="tensors alone"):
        checkpoint._read(str(file))
    assert not (tmp_path / "ran").exists()

    torch.save({"a": torch.ones(30)}, file, _use_new_zipfile_serialization=is_zip)
    file.write_bytes(file.read_bytes()[:-40])
    with pytest.raises(DataError, match="cut short"):
        checkpoint._read(str(file))


def test_a_tensor_cannot_reach_past_its_storage(tmp_path):
    torch.save({"a": torch.ones(8)}, tmp_path / "whole.pt")
    with zipfile.ZipFile(tmp_path / "whole.pt") as whole, zipfile.ZipFile(
        tmp_path / "short.pt", "w"
    ) as short:
        for name in whole.namelist():
            short.writestr(name, whole.read(name)[:28] if "/data/" in name else whole.read(name))
    with pytest.raises(ValueError, match="larger than its storage"):
        load_tensors(tmp_path / "short.pt")
    (tmp_path / "plain.pt").write_bytes(pickle.dumps(Call(os.getpid)))
    with pytest.raises(pickle.UnpicklingError, match="not plain data"):
        load_tensors(tmp_path / "plain.pt")


def test_a_captions_image_is_never_given_to_ghostscript():
    postscript = b"%!PS-Adobe-3.0 EPSF-3.0\n%%BoundingBox: 0 0 20 20\n%%EndComments\nshowpage\n"
    with pytest.raises(UnidentifiedImageError, match="EPS, which can run code"):
        get_image(postscript)
