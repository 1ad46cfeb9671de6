"""Whole programs: the two training examples, and Graphcore's app with our files in it."""

import os
import re
import runpy
import shutil
import subprocess
import sys

import pytest
import torch

from tests.helpers import ROOT, config, finish, write, write_dataset

pytestmark = pytest.mark.slow


def losses(output):
    return [float(loss) for loss in re.findall(r"epoch \d+: loss (.+)", output)]


def test_both_examples_learn_the_same(poptorch, tmp_path, monkeypatch, capsys):
    keys = ["model.image_size", "64", "model.micro_batch_size", "4", "training.epochs", "6"]
    for key in ("train.data_aug", "mosaic", "color"):  # So that the epochs' losses compare.
        keys += [f"dataset.{key}", "false"]
    arguments = [str(write_dataset(tmp_path, 16)), *keys]
    on_ipu = subprocess.Popen(
        [sys.executable, "examples/train_ipu.py", *arguments, "ipuopts.device_iterations", "2"],
        cwd=ROOT,
        env={**os.environ, "PYTHONPATH": os.pathsep.join([str(ROOT), os.environ["PYTHONPATH"]])},
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        text=True,
    )
    status, output, errors = finish(on_ipu)
    assert status == 0 and "Traceback" not in errors, errors

    monkeypatch.syspath_prepend(ROOT / "examples")
    monkeypatch.setattr(sys, "argv", ["train_gpu.py", *arguments])
    runpy.run_path(str(ROOT / "examples/train_gpu.py"), run_name="__main__")
    expected = losses(capsys.readouterr().out)
    assert len(expected) == 6 and expected[-1] < expected[0]
    assert losses(output) == pytest.approx(
        expected, abs=0.01 if torch.cuda.is_available() else 2e-4
    )


def test_graphcores_loader_runs_on_the_files_that_replace_its_own(poptorch, tmp_path):
    shutil.copytree(ROOT / "utils", tmp_path / "app/utils")
    assert not (tmp_path / "app/utils/__init__.py").exists()  # It would hide the app's own modules.
    dataset_class = runpy.run_path(str(tmp_path / "app/utils/dataset.py"))["Dataset"]
    write_dataset(tmp_path / "coco", 9)
    write(tmp_path / "coco/val2017.txt", "".join(f"./images/{i:04}.png\n" for i in range(9)))
    dataset = dataset_class(path=f"{tmp_path}/", cfg=config(32), mode="test")
    options = poptorch.Options().deviceIterations(2)
    loader = poptorch.DataLoader(
        options, dataset, batch_size=2, num_workers=2, mode=poptorch.DataLoaderMode.Async
    )
    try:
        seen = []
        for images, labels, _, indices in loader:
            for image, rows, index in zip(images, labels, indices):
                assert torch.equal(image, dataset[index][0]) and torch.equal(
                    rows, dataset[index][1]
                )
                seen.append(loader.dataset.images_id[index])
    finally:
        loader.terminate()
    assert seen == [*range(8)]
