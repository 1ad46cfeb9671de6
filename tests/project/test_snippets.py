"""Every snippet in the docs runs, in the order of its page, on small generated data.

A page's `python` blocks share their names. Its `sh` blocks run their `yolo-data` commands, and a
block with a `title` is also saved under that name.
"""

import contextlib
import io
import logging
import re
import shlex
import socket
import sys
from pathlib import Path

import cv2
import numpy as np
import pytest
import torch

from tests.helpers import ROOT, finish, python, texture, write
from tests.service.serving import serving, token_of
from tests.storage.stores import (
    minio,  # noqa: F401
    s3,  # noqa: F401
)
from tests.training import tiny_detr
from yolo_data import load_config
from yolo_data.cli import bench, main
from yolo_data.detect import Yolov4P5
from yolo_data.multimodal import synthetic

BLOCK = re.compile(r'^```(\w+)(?: title="(.*?)")?\n(.*?)^```', re.M | re.S)
PAGES = [
    str(path.relative_to(ROOT))
    for path in sorted([ROOT / "README.md", *ROOT.glob("docs/**/*.md")])
    if re.search(r"^(```(python|yaml title)|yolo-data )", path.read_text("utf-8"), re.M)
]
NOT_RUN = {  # A text that marks the block, and the reason.
    "google-bert/": "It downloads a tokenizer, and reads a published dataset.",
    "path/to/txt_db": "It reads a published dataset.",
    "yolo-data serve": "It never ends. The test starts a server of its own.",
    "blur: float": "It is a line of the package, of a kind that test_extending.py checks.",
}
SMALLER = {
    "generate shapes": "generate shapes --images 10",
    "--task segment": "--task segment --images 10",
    "--task pose": "--task pose --images 10",
    "epochs = 20\n": "epochs = 3\n",
    '*("dataset.mean"': '*("model.image_size", 64, "dataset.mean"',
    'threshold", 0.001]': 'threshold", 0.9, "model.image_size", 32]',
    '"yolo11n.pt"': '"yolo11n.yaml"',
    "epochs=100": "epochs=1, imgsz=64, plots=False, amp=False, project='runs'",
    "servers=2": "servers=1",
    "ray.init()": "ray.init('local', num_cpus=1, num_gpus=0, include_dashboard=False, "
    "object_store_memory=10**8)",
}
OPTIONAL = ("accelerate", "albumentations", "lightning", "pyarrow", "ray", "transformers")


class Page:
    """Each method with a page's name makes what the page assumes, and may check its result."""

    def __init__(self, request, text):
        self.fixture, self.text, self.names = (
            request.getfixturevalue,
            text,
            {"__name__": "__main__"},
        )
        self.patch = self.fixture("monkeypatch")

    def run(self):
        for old, new in SMALLER.items():
            self.text = self.text.replace(old, new)
        for language, title, code in BLOCK.findall(self.text):
            if any(mark in code for mark in NOT_RUN):
                continue
            if title:
                write(Path(title), code)
            if language == "python":
                self.run_python(code)
            elif language == "yaml" and title:
                load_config(title)
            elif language == "sh":
                for line in re.findall(r"^yolo-data (.*)", code, re.M):
                    assert main(shlex.split(line, comments=True)) == 0, line

    def run_python(self, code):
        exec(compile(code, "<snippet>", "exec"), self.names)

    def tutorial(self):
        self.run()
        assert self.names["scores"].image_count == 2 and Path("preview.png").exists()

    def ultralytics(self):
        self.fixture("offline_ultralytics")

        def in_a_process_of_its_own(code):
            status, _, errors = finish(python("-c", code))
            assert status == 0 and "yolo_data: 8 images" in errors, errors

        self.run_python = in_a_process_of_its_own
        self.run()

    def detr(self):
        pytest.importorskip("scipy")
        tiny_detr(sys.modules["transformers"]).save_pretrained("facebook/detr-resnet-50")
        self.run()

    def evaluation(self):
        with socket.create_server(("127.0.0.1", 0)) as free:
            port = free.getsockname()[1]
        launcher = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": port, "RANK": 0, "WORLD_SIZE": 1}
        loopback = {"GLOO_SOCKET_IFNAME": socket.if_indextoname(1), "LOCAL_RANK": 0}
        for name, value in {**launcher, **loopback}.items():
            self.patch.setenv(name, str(value))
        self.run()

    def many_gpus(self):
        self.evaluation()
        assert torch.load("state.pt")["loader"]["epoch"] == 3

    def masks_and_poses(self):
        self.run()
        assert self.names["evaluator"].coco_scores("segm").map > 0.9

    def large_images(self):
        self.run()
        assert self.names["evaluator"].coco_scores().map > 0.99

    def deep_images(self):
        values = 8000 + texture(80, 60)[..., 0].astype(np.uint16)
        for split in ("train", "val"):
            content = cv2.imencode(".png", values + len(split))[1].tobytes()
            write(Path(f"path/to/thermal/images/{split}/a.png"), content)
            write(Path(f"path/to/thermal/labels/{split}/a.txt"), "0 0.5 0.5 0.5 0.5")
        self.run()
        assert self.names["batch"].images.dtype == torch.float32

    def remote_data(self):
        self.text = self.text.replace("s3://bucket/data", self.fixture("s3").upload("path/to/data"))
        self.run()

    def your_own_source(self):
        rows = "Car 0 0 1.8 10.0 4.0 30.0 16.0 1 1 3 -16 2 58 1\n"
        rows += "DontCare -1 -1 -10 1 1 5 5 -1 -1 -1 0 0 0 0\n"
        write(Path("kitti/training/label_2/000001.txt"), rows)
        write(Path("kitti/training/image_2/000001.png"), texture(40, 20))
        self.run()
        np.testing.assert_allclose(self.names["index"].boxes(0), [[0, 0.5, 0.5, 0.5, 0.6]])

    def speed(self):
        self.patch.setattr(bench, "_ENOUGH_SECONDS", 0)
        self.run()

    def service(self):
        pytest.importorskip("pyarrow.flight")
        if "import ray" in self.text:
            self.fixture("ray")
        with serving("path/to/data", None) as address:
            if "YOLO_DATA_TOKEN" in self.text:
                self.patch.setenv("YOLO_DATA_TOKEN", token_of(address).secret)
            self.text = self.text.replace("grpc://127.0.0.1:8815", address)
            self.run()

    def ipu(self):
        self.fixture("poptorch")
        self.run()

    def multimodal(self):
        for module in ("lmdb", "lz4", "msgpack", "pyarrow"):
            pytest.importorskip(module)
        self.patch.setattr(synthetic, "SIZE", synthetic.Size(5, 8, 6))
        self.run()

    def graphcore(self):
        write(Path("path/to/photo.jpg"), texture(60, 40))
        self.run()

    def yolov4(self):
        with torch.device("meta"):
            shapes = Yolov4P5(load_config("inference-yolov4p5")).state_dict()
        zeros = {k: torch.zeros((), dtype=v.dtype).expand(v.shape) for k, v in shapes.items()}
        torch.save(zeros, "yolov4-p5-sd.pt")
        self.patch.setattr(torch.nn.Conv2d, "reset_parameters", lambda conv: None)
        self.run()


@pytest.mark.slow
@pytest.mark.parametrize("path", PAGES)
def test_the_snippets_of_a_page_run(path, request, tmp_path, monkeypatch):
    text = (ROOT / path).read_text("utf-8")
    for module in OPTIONAL:
        if re.search(rf"^(from|import) {module}\b", text, re.M):
            pytest.importorskip(module)
    if "Evaluator" in text:
        pytest.importorskip("pycocotools")
    monkeypatch.chdir(tmp_path)
    with contextlib.redirect_stdout(io.StringIO()):
        for name, count in (("data", "10"), ("other", "5")):
            main(["generate", f"path/to/{name}", "--images", count])
    page, logger = Page(request, text), logging.getLogger("yolo_data")
    request.addfinalizer(lambda level=logger.level: logger.setLevel(level))
    request.addfinalizer(page.names.clear)  # Its loaders then end their threads.
    getattr(page, Path(path).stem.replace("-", "_"), page.run)()


def test_every_exception_is_still_needed():
    text = "".join((ROOT / path).read_text("utf-8") for path in PAGES)
    assert [mark for mark in (*NOT_RUN, *SMALLER) if mark not in text] == []
