"""`yolo-data preview`."""

import re

import numpy as np
import pytest
from PIL import Image

from tests.helpers import ROW, config, joined, one_epoch, write
from tests.reading import writers as formats
from yolo_data import Loader
from yolo_data.batch.drawing import draw_sheet
from yolo_data.cli import main, preview


@pytest.fixture(autouse=True)
def working_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.mark.parametrize("mode", ["train", "test"])
def test_a_preview_shows_the_loaders_own_samples(tmp_path, mode):
    data = tmp_path / "data"
    formats.ultralytics(data)
    arguments = ["--mode", mode, "--seed", "3", "--count", "2", "--batch-size", "1"]
    assert main(["preview", str(data), *arguments, "model.image_size", "256"]) == 0
    with Loader(data, config(256), mode=mode, seed=3) as loader:
        expected = np.array(draw_sheet([joined(loader)], formats.NAMES, 2))
    picture = np.array(Image.open("plots/preview.png"))
    differing = (picture[:256] != expected).any(axis=2).mean()
    assert differing <= (0.02 if mode == "train" else 0)  # A mosaic's cells are numbered.
    assert (picture[256:] < 100).any()


def test_a_preview_names_the_files_that_each_sample_shows(tmp_path, capsys):
    for level in range(10, 100, 10):
        write(tmp_path / f"data/{level}.png", np.full((40, 50, 3), level, np.uint8))
        write(tmp_path / f"data/{level}.txt", ROW)
    keys = {f"dataset.train.hsv_{letter}_gain": 0 for letter in "hsv"}
    words = ["--mode", "train", "--count", 9, "--batch-size", 4, "--out", tmp_path / "a.png"]
    words += [word for pair in {**keys, "model.image_size": 64}.items() for word in pair]
    assert main(["preview", *map(str, [tmp_path / "data", *words])]) == 0
    samples = capsys.readouterr().out.split("Sample")[1:]
    assert len(samples) == 9
    for text, image in zip(samples, one_epoch(tmp_path / "data", config(64, keys)).images):
        named = set(map(int, re.findall(r"data/(\d+)\.png", text)))
        counts = np.bincount(image[0].flatten(), minlength=100)
        assert {level for level in range(10, 100, 10) if counts[level] > 128} <= named
        assert (
            sum(counts[level] == 0 for level in named) <= 2
        )  # A sliver blends with its neighbour.


def test_preview_marks_each_image_of_a_rotated_mosaic_on_its_own_pixels(tmp_path, monkeypatch):
    for number in range(8):
        write(tmp_path / f"data/images/{number}.png", np.full((60, 80, 3), 10 * number, np.uint8))
        write(tmp_path / f"data/labels/{number}.txt", "0 0.5 0.5 0.5 0.5")
    drawn = []
    monkeypatch.setattr(
        preview, "draw_sheet", lambda *given: drawn.extend(given) or draw_sheet(*given)
    )
    keys = ["model.image_size", "128", "dataset.color", "false", "dataset.train.degrees", "45"]
    assert main(["preview", "data", "--device", "cpu", *keys]) == 0
    (batch,), _, _, samples = drawn
    checked = 0
    for image, shown in zip(batch.images[:, 0], samples):
        for path, x, y in shown:
            level = 10 * int(path[-5])
            if (image == level).sum() > 200:  # A sliver has no clear middle.
                assert image[int(y * 128), int(x * 128)] == level
                checked += 1
    assert checked > 40
