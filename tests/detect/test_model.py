"""YOLOv4-P5: its layout, its arithmetic, fusing and checkpoints."""

import copy
import json
import os
import tarfile

import numpy as np
import pytest
import torch

from tests.helpers import write
from yolo_data import DataError, DataWarning, load_config
from yolo_data.detect import Detections, Yolov4P5, load_model
from yolo_data.detect.yolov4 import checkpoint
from yolo_data.detect.yolov4.model import Suppression
from yolo_data.detect.yolov4.runners import TorchRunner

# By input width, then by head: the values at 0, n // 3, 2n // 3 and n - 1, the sum, and the sum of
# absolutes. Graphcore's model gives these for the weights and pixels made below.
RAW = {
    64: [
        (-0.12198, -0.48834, -0.66921, -0.27353, -0.99, 6217.95),
        (0.16635, -0.03131, -0.16321, 0.08994, 78.55, 1055.69),
        (-0.98819, -0.25046, 0.96268, -0.20439, -26.42, 573.40),
    ],
    320: [
        (-0.10423, -1.58856, -2.87262, -1.20234, -1607.66, 129452.09),
        (0.41259, -1.65117, -0.65304, 0.21271, 1844.64, 22963.62),
        (-2.08472, -4.81674, 6.97285, -2.05663, -634.05, 16136.23),
    ],
}
SECOND_ROWS = [
    (10.984, 4.576, 9.467, 16.980, 0.4464, 0.4753),
    (25.308, 10.384, 55.849, 74.976, 0.5349, 0.5109),
    (43.982, 14.445, 218.597, 586.447, 0.6725, 0.2176),
]
LAST_ROWS = [
    (62.344, 59.101, 52.424, 53.714, 0.4500, 0.4897),
    (59.973, 53.140, 253.812, 150.247, 0.4608, 0.4445),
    (43.158, 50.617, 575.072, 506.626, 0.6779, 0.5291),
]
DECODED_SUMS = [47447.97, 23789.67, 18447.25]


def config(*overrides):
    return load_config("inference-yolov4p5.yaml", ["inference.nms", False, *overrides])


def pixels(width):
    c, y, x = np.ogrid[:3, :64, :width]
    return torch.from_numpy((x * x + 3 * y * y + x * y + 7 * x + 85 * c) % 256).byte()[None]


def keyed_values(number, name, shape):
    prime = 2147483647
    a = (np.arange(shape.numel(), dtype=np.int64) + 1 + 1000003 * (number + 1)) % prime
    t = 48271 * a % prime
    for _ in range(2):
        t = (t * t + a) % prime
    u = torch.from_numpy(2 * t / prime - 1).reshape(shape)
    if len(shape) == 4:
        return 2 * u / shape[1:].numel() ** 0.5
    return 1 + u / 4 if name.endswith(("weight", "running_var")) else u / 10


@pytest.fixture(autouse=True)
def no_gradients():
    with torch.no_grad():
        yield


@pytest.fixture(scope="module")
def model():
    model = Yolov4P5(config()).eval()
    for number, (name, tensor) in enumerate(model.state_dict().items()):
        if tensor.ndim:
            tensor.copy_(keyed_values(number, name, tensor.shape))
    return model


@pytest.fixture(scope="module")
def group_model():
    return Yolov4P5(config("model.normalization", "group", "model.activation", "relu"))


@pytest.fixture
def quick_build(monkeypatch):
    """Drawing 70 million random weights is most of the time that a load takes."""
    monkeypatch.setattr(torch.nn.Conv2d, "reset_parameters", lambda conv: conv.weight.data.zero_())


def parameter_count(model):
    return sum(tensor.numel() for tensor in model.parameters())


def hollow(model):
    """Return a state dict of the right shapes that takes no room in a file."""
    return {name: v.new_ones(()).expand(v.shape) for name, v in model.state_dict().items()}


def assert_same_output(model, other):
    for ours, theirs in zip(model(pixels(64)), other(pixels(64))):
        torch.testing.assert_close(ours, theirs, rtol=1e-4, atol=1e-4)


def test_the_counts_of_parameters_and_entries_are_graphcores(model, group_model):
    parts = [parameter_count(part) for part in model.children()]
    assert parts == [40_252_256, 29_971_456, 87_380, 174_420, 348_500]
    assert parameter_count(model) == parameter_count(group_model) == 70_834_012
    assert len(model.state_dict()) == 941
    assert len(group_model.optimize_for_inference().state_dict()) == 476


def test_keys_and_shapes_are_graphcores_in_its_order(model, samples):
    file = samples.parent / "specs/yolov4p5_state_dict.tsv"
    if not file.is_file():
        pytest.skip("the list of Graphcore's entries is not beside the samples")
    expected = [line.split("\t") for line in file.read_text().splitlines()]
    entries = [(name, list(tensor.shape)) for name, tensor in model.state_dict().items()]
    assert entries == [(name, json.loads(shape)) for name, shape in expected]


@pytest.mark.parametrize("width", RAW)
def test_raw_outputs_are_graphcores(model, width, monkeypatch):
    monkeypatch.setattr(model, "training", True)  # Raw heads, while the norms stay in eval.
    for raw, stride, expected in zip(model(pixels(width) / 255), (8, 16, 32), RAW[width]):
        assert raw.shape == (1, 4, 64 // stride, width // stride, 85)
        flat = raw.permute(0, 1, 4, 2, 3).flatten().double()
        picked = flat[[0, len(flat) // 3, 2 * len(flat) // 3, -1]]
        assert picked.tolist() == pytest.approx(expected[:4], abs=0.001)
        assert [flat.sum(), flat.abs().sum()] == pytest.approx(expected[4:], abs=0.5)


def test_decoded_outputs_are_graphcores(model):
    heads = model(pixels(64))
    assert [head.shape for head in heads] == [(1, 256, 85), (1, 64, 85), (1, 16, 85)]
    for (rows,), second, last, total in zip(heads, SECOND_ROWS, LAST_ROWS, DECODED_SUMS):
        for row, expected in ((rows[1], second), (rows[-1], last)):
            assert row[:4].tolist() == pytest.approx(expected[:4], abs=0.01)
            assert row[4:6].tolist() == pytest.approx(expected[4:], abs=0.001)
        assert rows.double().sum() == pytest.approx(total, abs=0.5)


def test_each_cell_of_an_oblong_map_decodes_to_its_own_centre(model):
    rows = model.headp4.decoded(torch.zeros(1, 4, 2, 3, 85))[0, :, :4].tolist()
    anchors = [(48, 102), (119, 96), (97, 189), (217, 184)]
    assert rows == [[x, y, w, h] for w, h in anchors for y in (8, 24) for x in (8, 24, 40)]


@pytest.mark.slow
@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_a_runner_gives_the_models_detections_in_parts_or_whole(model, device, monkeypatch):
    monkeypatch.setattr("yolo_data.detect.yolov4.runners._CPU_PIXELS", 2 * 64 * 64)
    monkeypatch.setattr(torch.backends.cudnn, "allow_tf32", False)
    monkeypatch.setattr(model, "suppresses", True)
    images = torch.cat([pixels(64), pixels(64).flip(2), pixels(64).flip(3)])
    expected = model(images)
    runner = TorchRunner(copy.deepcopy(model), "single", torch.device(device))
    found = runner(images.to(device)).detections
    assert isinstance(expected, Detections) and expected.counts.min() > 0
    assert found.counts.tolist() == expected.counts.tolist()
    torch.testing.assert_close(found.rows.cpu().sum(1), expected.rows.sum(1), rtol=1e-3, atol=0.1)


@pytest.mark.gpu
@pytest.mark.parametrize("precision", ["half", "mixed"])
def test_float16_on_a_gpu_scores_as_float32_does(model, precision, monkeypatch):
    monkeypatch.setattr(model, "suppresses", True)
    monkeypatch.setattr(model, "suppression", Suppression(2000, 0.001, 0.65, 1))
    images = pixels(64)
    fused = copy.deepcopy(model).optimize_for_inference()
    found = TorchRunner(fused, precision, torch.device("cuda"))(images.cuda()).detections
    best, expected = found.rows[..., 4].cpu(), model(images).rows[..., 4]
    assert expected.item() > 0.1 and best.item() == pytest.approx(expected.item(), abs=0.02)


def anchors_of(model):
    return torch.stack([head.anchor_wh for head in model.heads])


def test_a_checkpoints_own_anchors_are_used_or_named(model, tmp_path, quick_build):
    def loaded(entries, *overrides):
        torch.save({**hollow(model), **entries}, tmp_path / "w.pt")
        return anchors_of(load_model(config(*overrides), tmp_path / "w.pt"))

    usual, strides = anchors_of(model), torch.tensor([8, 16, 32])[:, None, None]
    other = usual + torch.tensor([3, 5])
    stored = {"m.anchors": other / strides, "m.anchor_grid": other.reshape(3, 1, 4, 1, 1, 2)}
    assert torch.equal(loaded(stored), other)
    assert torch.equal(loaded({"m.anchors": (usual / strides).half()}), usual)
    with pytest.raises(DataError, match=r"other anchors.*p3width \[16.0, 34.0, 27.0, 64.0\]"):
        loaded(stored, "model.anchors.p3width", [13, 31, 24, 61])
    with pytest.raises(DataError, match=r"in grid cells, as in YOLOv5, set p3width \[16.0, "):
        loaded({"m.anchors": other / strides})


@pytest.mark.slow
def test_each_form_of_checkpoint_loads_by_position(model, tmp_path, quick_build):
    saved = copy.deepcopy(model)
    for count, fuse_all_layers in ((941, None), (361, False), (346, True)):
        if fuse_all_layers is not None:
            saved.optimize_for_inference(fuse_all_layers)
        entries = [(f"model.{count - n}", v) for n, v in enumerate(saved.state_dict().values())]
        assert len(entries) == count and (count != 361 or parameter_count(saved) == 70_794_268)
        entries.insert(-6, ("model.31.anchor_grid", anchors_of(model)))
        torch.save(dict(entries), tmp_path / "weights.pt")
        assert_same_output(load_model(config(), tmp_path / "weights.pt"), model)
    (tmp_path / "weights.pt").unlink()


def test_group_norm_loads_and_surplus_entries_are_named(group_model, tmp_path, quick_build):
    entries = {**hollow(group_model), "step": torch.tensor(7)}
    entries["headp5.detect.bias"] = torch.arange(340).half()
    torch.save(entries, tmp_path / "w.pt")
    with pytest.warns(DataWarning, match="477 entries.*'step' on are not used"):
        loaded = load_model(config("model.normalization", "group"), tmp_path / "w.pt")
    assert loaded.headp5.detect.bias.tolist() == list(range(340)) and not loaded.training
    with pytest.raises(DataError, match=r"entry 4, 'backbone.cspdark1.downsample.conv.weight'"):
        load_model(config(), tmp_path / "w.pt")


@pytest.mark.parametrize(
    ("change", "overrides", "message"),
    [
        (dict, ["model.n_classes", 3], r"\[340, 256, 1, 1\].*\[32, 256, 1, 1\].*n_classes"),
        (dict, ["model.input_channels", 1], "Set model.input_channels"),
        (dict, ["model.normalization", "group"], "set model.normalization to batch"),
        (lambda e: dict(list(e.items())[:-1]), [], "ends after 940 of 941 entries"),
        (lambda e: dict(sorted(e.items())), [], "must be in the model's order"),
        (lambda e: {**e, "headp3.detect.bias": torch.ones(340) / 0}, [], "bias' holds values"),
    ],
)
def test_a_checkpoint_that_does_not_fit_is_refused(
    model, tmp_path, quick_build, change, overrides, message
):
    torch.save(change(hollow(model)), tmp_path / "w.pt")
    with pytest.raises(DataError, match=message):
        load_model(config(*overrides), tmp_path / "w.pt")


class MakesAFolder:
    def __init__(self, path):
        self.path = str(path)

    def __reduce__(self):
        return os.mkdir, (self.path,)


def test_a_file_that_is_no_flat_dict_of_tensors_is_refused_and_runs_nothing(tmp_path, monkeypatch):
    monkeypatch.setattr(checkpoint, "Yolov4P5", None)  # It is refused before a model is built.
    torch.save({"a": MakesAFolder(tmp_path / "ran")}, tmp_path / "code.pt")
    torch.save({"model": {"a": torch.ones(1)}}, tmp_path / "nested.pt")
    torch.save(torch.ones(1), tmp_path / "tensor.pt")
    write(tmp_path / "cut.pt", (tmp_path / "nested.pt").read_bytes()[:200])
    write(tmp_path / "empty.pt", b"")
    write(tmp_path / "page.pt", "<html>Access denied</html>")
    with tarfile.open(tmp_path / "weights.tar.gz", "w:gz") as archive:
        archive.add(tmp_path / "nested.pt")
    messages = {
        "code.pt": "tensors alone",
        "nested.pt": "flat dict.*'model'",
        "tensor.pt": "holds a Tensor",
        "cut.pt": "cut short",
        "empty.pt": "cut short",
        "page.pt": "torch.save",
        "weights.tar.gz": "Unpack it",
        "absent.pt": "No such file",
        "": "Is a directory",
    }
    for name, message in messages.items():
        with pytest.raises(DataError, match=message):
            load_model(config(), tmp_path / name)
    assert not (tmp_path / "ran").exists()


@pytest.mark.parametrize(
    ("key", "value"),
    [
        ("model.activation", "silu"),
        ("model.normalization", "layer"),
        ("model.strides", [8, 16]),
        ("model.n_classes", 0),
        ("model.anchors.p4width", [1, 2]),
        ("inference.pre_nms_topk_k", 0),
        ("inference.nms_max_detections", -1),
    ],
)
def test_a_setting_that_the_model_cannot_take_is_named(key, value, quick_build):
    with pytest.raises(DataError, match=key):
        Yolov4P5(config(key, value))


def test_sides_must_be_multiples_of_32(model):
    with pytest.raises(DataError, match="multiples of 32, not 80x64"):
        model(pixels(80))
