"""`run` with the model: Graphcore's flags, its output, evaluation and the IPU."""

import argparse
import json
import re
import sys
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
from PIL import Image

from tests.helpers import finish, python, texture, write
from yolo_data import DataWarning, load_config
from yolo_data.cli import main, run
from yolo_data.cli.parser import build_parser
from yolo_data.cli.run import config_from, measuring
from yolo_data.cli.run.outputs import _detector_names
from yolo_data.detect import Yolov4P5
from yolo_data.detect.yolov4.runners import Step, Timing, TorchRunner
from yolo_data.graphcore.class_names import read_class_file

pytestmark = pytest.mark.slow

SMALL = ["--image-size", "32", "--batch-size", "2"]


def has_report(output, size, iterations, batch_size, steps):
    lines = [
        f"Inference stats: image size {size}, device iterations {iterations}, "
        f"batch size {batch_size}, {steps} steps",
        "-" * 50,
        "Inference",
        "Average Min Latency per Batch: X ms",
        "Average Max Latency per Batch: X ms",
        "Per-batch latency avg: X ms",
        "Average Inference throughput: X samples/sec",
        "-" * 50,
        "Waited for data: ",
    ]
    return re.search("\n".join(lines).replace("X", r"\d+\.\d{3}"), output)


@pytest.fixture(autouse=True)
def quick_runs(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(run, "_DATASET_ROOTS", (".",))
    monkeypatch.setattr(measuring, "_RANDOM_SECONDS", 1e6)  # A busy machine must change nothing.
    monkeypatch.setattr(torch.nn.Conv2d, "reset_parameters", lambda conv: conv.weight.data.zero_())


@pytest.fixture(scope="module")
def weights(tmp_path_factory):
    """A checkpoint that sees a stop sign, 24 by 8 px, in the middle of any 32 px input."""
    with torch.device("meta"):
        model = Yolov4P5(load_config("inference-yolov4p5.yaml"))
    state = model.optimize_for_inference(fuse_all_layers=False).state_dict()
    entries = {name: torch.zeros(()).expand(value.shape) for name, value in state.items()}
    entries["headp3.detect.bias"] = entries["headp4.detect.bias"] = torch.full((340,), -9.0)
    bias = torch.full((340,), -9.0)
    bias[:2], bias[[4, 5 + 11]] = 0, 3
    bias[2:4] = torch.logit((torch.tensor([24 / 171, 8 / 384])).sqrt() / 2)
    file = tmp_path_factory.mktemp("weights") / "stop.pt"
    torch.save({**entries, "headp5.detect.bias": bias}, file)
    return str(file)


@pytest.fixture
def coco(tmp_path):
    """Five images in Graphcore's layout. All but the last have the box that `weights` sees."""
    root, content = tmp_path / "coco", {"images": [], "annotations": []}
    for number, (width, height) in enumerate(
        [(64, 32), (32, 64), (96, 48), (128, 64), (64, 64)], 1
    ):
        w, h = max(width, height) * 24 / 32, max(width, height) * 8 / 32
        w, h = (min(w, width), h) if number < 5 else (h, w)
        write(root / f"images/val2017/{number:03}.jpg", texture(width, height))
        write(root / f"labels/val2017/{number:03}.txt", f"11 .5 .5 {w / width} {h / height}")
        content["images"].append({"id": number, "file_name": f"{number:03}.jpg"})
        box = [(width - w) / 2, (height - h) / 2, w, h]
        content["annotations"].append({"image_id": number, "category_id": 13, "bbox": box})
    content["categories"] = [{"id": 13, "name": "stop sign"}]
    write(root / "annotations/instances_val2017.json", json.dumps(content))
    write(root / "val2017.txt", "".join(f"./images/val2017/{n:03}.jpg\n" for n in range(1, 6)))
    write(root / "train2017.txt", (root / "val2017.txt").read_text())
    return root


def output_of(capsys, *arguments):
    status = main(["run", *map(str, arguments)])
    output, errors = capsys.readouterr()
    assert status == 0, errors
    return output


def config_of(*words, overrides=()):
    return config_from(
        build_parser().parse_args(["run", *words], argparse.Namespace(overrides=overrides))
    )


def assert_four_of_five_are_found(output):
    assert re.search(r"\n +all +5 +5 +0\.80000 +0\.80000 ", output)
    results = json.loads(Path("plots/detections.json").read_text())
    assert [(r["image_id"], r["category_id"]) for r in results] == [(n, 13) for n in range(1, 6)]
    assert results[0]["bbox"] == pytest.approx([8, 8, 48, 16], abs=0.1)


def test_a_flag_that_is_not_given_overrides_nothing():
    keys = {
        "model": {"ipu": False, "sharded": True},
        "eval": {"metrics": False, "verbose": True},
        "inference": {"plot_output": True},
        "training": {"auto_loss_scaling": True, "logging_interval": 7, "weight_avg_decay": 0.5},
    }
    file = write(Path("custom.yaml"), json.dumps(keys))
    assert config_of("--config", str(file)) == load_config(file)


def test_each_of_graphcores_flags_sets_its_key():
    same_name = {
        "system": "num_ipus=2 num_workers=3",
        "model": "input_channels=1 image_size=64 micro_batch_size=5 activation=relu "
        "normalization=group class_name_path=x.yaml mode=test_inference precision=mixed",
        "ipuopts": "device_iterations=6 gradient_accumulation=7",
        "training": "epochs=8 checkpoint_interval=9 logging_interval=11 initial_lr=0.5 "
        "weight_avg_decay=0.25",
        "inference": "class_conf_threshold=0.1 obj_threshold=0.2 iou_threshold=0.7 plot_dir=p "
        "plot_threshold=0.8 pre_nms_topk_k=12 nms_max_detections=13 plot_step=14",
        "dataset": "max_bbox_per_scale=15",
    }
    cases = [
        (f"--{pair.partition('=')[0].replace('_', '-')}={pair.partition('=')[2]}", f"{node}.{pair}")
        for node, pairs in same_name.items()
        for pair in pairs.split()
    ]
    cases += [
        ("--num-classes=3", "model.n_classes=3"),
        ("--exec-cache=e", "training.exec_cache_path=e"),
        ("--momentum-lr=0.5", "training.momentum=0.5"),
        ("--dataset-name=2017", "dataset.name=2017"),
        ("--train-file=a.txt", "dataset.train.file=a.txt"),
        ("--test-file=b.txt", "dataset.test.file=b.txt"),
        ("--cpu", "model.ipu=false"),
        ("--sharded", "model.sharded=true"),
        ("--auto-loss-scaling", "training.auto_loss_scaling=true"),
        ("--plot-output", "inference.plot_output=true"),
        ("--no-eval", "eval.metrics=false"),
        ("--verbose", "eval.verbose=true"),
    ]
    for flag, setting in cases:
        assert config_of(flag) == load_config("inference-yolov4p5.yaml", setting.split("=")), flag
    assert config_of("--image-size=64", overrides=["model.image_size", 32]).model.image_size == 64


def test_weights_are_scored_at_a_low_threshold_unless_the_user_sets_one(tmp_path):
    def threshold(*words, **options):
        return config_of("--weights", "w.pt", *words, **options).inference.class_conf_threshold

    write(tmp_path / "based.yaml", "base: inference-yolov4p5\nmodel: {image_size: 64}")
    write(tmp_path / "set.yaml", "base: based.yaml\ninference: {class_conf_threshold: 0.4}")
    write(tmp_path / "above.yaml", "base: set.yaml")
    assert threshold() == threshold("--config", "based.yaml") == 0.001
    assert threshold("--config", "training-640", "--mode", "test") == 0.001
    assert threshold("--config", "set.yaml") == threshold("--config", "above.yaml") == 0.4
    assert threshold("--class-conf-threshold", "0.4") == 0.4
    assert threshold(overrides=["inference.class_conf_threshold", "0.4"]) == 0.4
    assert threshold("--mode", "test_inference") == 0.4  # It is timed, and not scored.


def test_weights_evaluate_the_whole_split(coco, weights, capsys, tmp_path, cache):
    pytest.importorskip("pycocotools")
    before = sorted(coco.rglob("*"))
    flags = ["--verbose", "--plot-output", "--plot-step", 2, "--precision", "single"]
    output = output_of(capsys, "--data", f"{tmp_path}/", "--weights", weights, *SMALL, *flags)
    assert has_report(output, "32x32", 1, 2, 3) and "random" not in output
    assert "images/s (5 images" in output and "Picture: " in output
    assert "above a score of 0.001 (inference.class_conf_threshold)" in output
    assert re.search(r"\n +stop sign +5 +5 ", output) and "maxDets=100 ] = 0.802" in output
    results = sorted((cache / "plots").glob("detection_*.png"))  # We are in the folder named.
    assert [Image.open(file).size for file in results] == [(64, 32), (32, 64), (64, 64)]
    assert sorted(coco.rglob("*")) == before and not Path("plots").exists()


def test_without_the_eval_extra_the_table_and_results_remain(coco, weights, capsys, monkeypatch):
    monkeypatch.setitem(sys.modules, "faster_coco_eval", None)
    output = output_of(capsys, "--weights", weights, "--cpu", *SMALL)
    assert_four_of_five_are_found(output)
    assert "yolo_data[eval]" in output and "Falling back" not in output


def test_a_dataset_that_numbers_classes_otherwise_is_matched_by_name(coco, weights, capsys):
    file = coco / "annotations/instances_val2017.json"
    output = output_of(capsys, file, "--weights", weights, "--benchmark", *SMALL)
    assert_four_of_five_are_found(output)
    assert "matched by name" in output and "Average Precision" not in output


def test_classes_are_matched_by_name_whenever_one_has_moved():
    cfg = load_config("inference-yolov4p5.yaml")
    cocos = read_class_file(cfg).names
    respelt = [{"motorcycle": "motorbike", "tv": "tvmonitor"}.get(name, name) for name in cocos]

    def names_for(in_dataset):
        return _detector_names(cfg, SimpleNamespace(has_names=True, names=in_dataset))

    assert names_for(respelt) == (respelt, False)
    assert names_for(sorted(respelt)) == names_for(["Dog", "yak"]) == (cocos, True)
    with pytest.warns(DataWarning, match="matched by number"):
        assert names_for(["RBC", "WBC"]) == (cocos, False)  # A person is not drawn as an RBC.


def test_a_class_file_with_too_few_ids_loses_no_result(coco, weights, capsys):
    (coco / "annotations/instances_val2017.json").unlink()
    classes = {"class_names": [f"class {n}" for n in range(80)], "coco_91_class": [1, 2]}
    file = write(Path("names.yaml"), json.dumps(classes))
    output_of(capsys, "--weights", weights, "--class-name-path", file, "--no-eval", *SMALL)
    results = json.loads(Path("plots/detections.json").read_text())
    assert [result["category_id"] for result in results] == [11] * 5


def test_no_eval_still_writes_the_results(coco, weights, capsys):
    output = output_of(capsys, "--weights", weights, "--no-eval", "--results", "out/r.json", *SMALL)
    assert "EVALUATION" not in output and len(json.loads(Path("out/r.json").read_text())) == 5


def test_random_weights_time_a_few_batches_and_claim_no_accuracy(coco, capsys, monkeypatch):
    sent = []
    session = SimpleNamespace(log=sent.append, finish=lambda: sent.append("end"))
    wandb = SimpleNamespace(init=lambda project, config, dir: sent.append(config) or session)
    monkeypatch.setitem(sys.modules, "wandb", wandb)
    monkeypatch.setattr(measuring, "_RANDOM_STEPS", 2)
    flags = ["--wandb", "--show-config", "--print-summary", "--device-iterations", 4]
    shape = ["model.image_width", 64, "model.input_channels", 1]
    link = ["dataset.test.image", "http://me:SECRET@127.0.0.1:9/a.jpg?sig=SECRET"]  # Never fetched.
    output = output_of(capsys, *SMALL, *flags, *shape, *link)
    assert "SECRET" not in output + repr(sent) and "a.jpg" in sent[0].dataset.test.image
    assert has_report(output, "64x32", 1, 2, 2) and "images/s (5 images" in output
    assert "the weights are random" in output and "mAP" not in output
    assert re.search(r"model\.ipu is true, but .*\. Falling back to the [CG]PU\.", output)
    assert "device_iterations: 4" in output and "Parameters: 70,833,436" in output
    assert Image.open("plots/batch.png").size == (2 * 64 + 6, 32)
    assert sorted(path.name for path in Path("plots").iterdir()) == ["batch.png"]
    assert sent[0].model.image_size == 32 and sent[2] == "end"
    assert f"throughput: {sent[1]['throughput']:.3f} samples/sec" in output


@pytest.mark.parametrize(
    ("seconds", "size", "expected"),
    [
        (7, 32, "batch size 2, 2 steps"),
        (40, 32, "gets 1 of its 2 images"),
        (2, 1056, "not timed. One image might take 34 s"),
    ],
)
def test_a_slow_cpu_gets_less_to_do(coco, capsys, monkeypatch, seconds, size, expected):
    def slow(_, images):
        return Step(None, Timing(seconds * len(images), 1, 1, 1))

    monkeypatch.setattr(measuring, "_RANDOM_SECONDS", 30)
    monkeypatch.setattr(TorchRunner, "__call__", slow)
    assert expected in output_of(capsys, "--cpu", *SMALL, "--image-size", size)


@pytest.mark.parametrize(
    ("words", "sentence"),
    [
        (["model.image_size", 50], "not timed. YOLOv4-P5 takes images whose sides are multiples"),
        (["model.activation", "silu", *SMALL], "not timed. model.activation must be"),
        (["--config", "training-640.yaml", *SMALL], "trains nothing"),
        (["inference.nms", "false", *SMALL], "Average Inference throughput"),
    ],
)
def test_whatever_the_pipeline_takes_still_runs(coco, capsys, words, sentence):
    output = output_of(capsys, *words)
    assert sentence in output and "Speed: " in output and "Picture: " in output


def test_test_inference_needs_no_dataset_no_ids_and_no_network(weights, capsys, monkeypatch):
    monkeypatch.setattr(measuring, "_BENCHMARK_STEPS", 3)
    flags = ["--benchmark", "--mode", "test_inference", "--weights", weights, "--plot-output"]
    image = write(Path("one.png"), texture(90, 60))
    output = output_of(capsys, *flags, *SMALL, "dataset.test.image", image, "dataset.task", "obb")
    assert has_report(output, "32x32", 1, 2, 3) and "has no labels" in output
    assert "synthetic" not in output and Image.open("plots/detection_1.png").size == (90, 60)


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (["--device", "ipu"], "An IPU needs PopTorch"),
        (["--cpu", "--device", "ipu"], "--cpu contradicts"),
        (["--wandb"], "pip install wandb"),
        (["--image-size", "big"], "model.image_size must be a whole number"),
        (["--results", "r.json"], "--results needs --weights"),
        (["--weights", "absent.pt"], "Cannot read absent.pt"),
        (["--weights", "{}", "--normalization", "group"], "set model.normalization to batch"),
        (["--weights", "{}", "--image-size", "50"], "multiples of 32, not 50x50"),
        (["--weights", "{}", "--results", "coco/r.json"], "is inside the dataset"),
    ],
)
def test_what_cannot_be_done_is_an_error(coco, weights, capsys, monkeypatch, words, message):
    monkeypatch.setitem(sys.modules, "poptorch", None)
    monkeypatch.setitem(sys.modules, "wandb", None)
    assert main(["run", *(word.format(weights) for word in words)]) == 1
    last = capsys.readouterr().err.splitlines()[-1]
    assert last.startswith("error: ") and message in last and not Path("plots").exists()


def test_an_ipu_gets_the_same_answer_and_only_fixed_shapes(
    coco, weights, capsys, poptorch, monkeypatch
):
    executors, wrap = [], poptorch.inferenceModel
    monkeypatch.setattr(
        poptorch, "inferenceModel", lambda *given: executors.append(wrap(*given)) or executors[-1]
    )
    monkeypatch.setenv("OMPI_COMM_WORLD_RANK", "1")
    monkeypatch.setenv("OMPI_COMM_WORLD_SIZE", "4")
    flags = ["--image-size", 32, "--device-iterations", 2, "--precision", "mixed"]
    output = output_of(capsys, "--weights", weights, "--profile-dir", "profile", *flags)
    assert "Device: ipu (1 IPU)" in output and has_report(output, "32x32", 2, 1, 3)
    assert_four_of_five_are_found(output)
    (executor,) = executors
    assert executor.options.profile_dir == str(Path("profile").absolute())
    model = executor.model.model
    assert model.neck.SPP.conv1.conv.weight.dtype == torch.float16
    assert model.headp3.detect.weight.dtype == torch.float32
    # Tensors without values pass only where no shape and no branch depends on one.
    images = torch.zeros(1, 3, 32, 32, dtype=torch.uint8, device="meta")
    assert executor.model.to("meta")(images).shape == (1, 84, 85)


def test_an_ipu_benchmark_warms_up_first(capsys, poptorch, monkeypatch):
    monkeypatch.setattr(measuring, "_BENCHMARK_STEPS", 2)
    calls = []
    monkeypatch.setattr(
        Yolov4P5, "candidates", lambda _, images: calls.append(len(images)) or torch.zeros(2, 1, 85)
    )
    flags = ["--benchmark", "--mode", "test_inference", "--device-iterations", 5]
    assert has_report(output_of(capsys, *flags, *SMALL), "32x32", 5, 2, 2)
    assert calls == [2] * 5 * (100 + 2)


def test_compiling_needs_no_ipu_but_running_does(coco, capsys, poptorch, monkeypatch):
    monkeypatch.setattr(poptorch, "ipuHardwareIsAvailable", lambda count: False)
    assert main(["run", "--device", "ipu", "--num-ipus", "2"]) == 1
    assert "does not find 2 IPUs" in capsys.readouterr().err
    output = output_of(capsys, "--compile-only", "--mode", "test_inference", *SMALL)
    assert "Device: ipu" in output and "are built" in output and "Speed" not in output
    monkeypatch.setenv("POPTORCH_IPU_MODEL", "1")
    output = output_of(capsys, "--compile-only", "--mode", "test_inference", *SMALL)
    assert "Device: ipu (1 simulated IPU)" in output and "are built" in output


def test_a_model_that_does_not_compile_is_one_line(capsys, poptorch, monkeypatch):
    def refuse(executor, images):
        raise poptorch.Error("Out of memory\non tile 0")

    monkeypatch.setattr(poptorch.PoplarExecutor, "compile", refuse)
    monkeypatch.setattr(measuring, "_BENCHMARK_STEPS", 1)
    words, reason = ["--mode", "test_inference", *SMALL], "on an IPU: Out of memory on tile 0\n"
    assert output_of(capsys, *words).endswith(reason)
    assert main(["run", "--benchmark", *words]) == 1 and capsys.readouterr().err.endswith(reason)


def test_only_run_imports_the_model(coco):
    script = (
        "import sys, yolo_data.cli, yolo_data.dataset, yolo_data.ipu\n"
        "assert not yolo_data.cli.main(['preview', 'coco', 'model.image_size', '32'])\n"
        "print([name for name in sys.modules if name.startswith(('yolo_data.detect', 'pycoco'))])"
    )
    status, output, errors = finish(python("-c", script))
    assert status == 0 and output.endswith("[]\n"), errors
