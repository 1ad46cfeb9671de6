"""The number of channels, where the user has not set it."""

import numpy as np
import pytest
import torch
from PIL import Image

from tests.helpers import ROW, config, one_epoch, texture, write
from tests.service.serving import serving
from yolo_data import DataError, Dataset, Loader, open_index
from yolo_data.cli import main
from yolo_data.export import export

pytest.importorskip("tifffile")
KEY = "model.input_channels"
BANDS = np.dstack([texture(48, 48, seed) for seed in range(2)])[..., :5]


def write_pages(folder, count=5, stated=5):
    """Write a dataset as Ultralytics does, with a band on each page."""
    first, *others = (Image.fromarray(BANDS[..., band]) for band in range(count))
    for split in ("train", "val"):
        write(folder / f"labels/{split}/a.txt", ROW)
        file = write(folder / f"images/{split}/a.tiff", b"")
        first.save(file, save_all=True, append_images=others, description=split)
    channels = f"channels: {stated}\n" if stated else ""
    write(folder / "data.yaml", f"train: images/train\nval: images/val\nnames: [pear]\n{channels}")
    return folder


def first_image(data, keys=None):
    return one_epoch(data, config(48, keys), mode="test").images[0].permute(1, 2, 0).numpy()


def test_a_manifest_gives_the_channels_in_every_interface(tmp_path, poptorch, capsys):
    pytest.importorskip("pyarrow.flight")
    from yolo_data.ipu import IpuLoader
    from yolo_data.service import RemoteLoader

    data, cfg = write_pages(tmp_path / "data"), config(48, {"dataset.strict": True})
    expected = torch.from_numpy(BANDS).permute(2, 0, 1)
    for source in (data, data / "data.yaml", open_index(data, "val").tiles(48)):
        assert np.array_equal(first_image(source, {"dataset.strict": True}), BANDS)
    assert torch.equal(Dataset(data, cfg, "test")[0][0], expected)
    with serving(data, cfg) as address, RemoteLoader(address, mode="test") as remote:
        assert torch.equal(next(iter(remote)).images[0], expected)
    with IpuLoader(data, cfg, mode="test", asynchronous=False) as loader:
        assert torch.equal(next(iter(loader)).images[0], expected)
    assert main(["check", str(data), "--deep", "--ignore", "near_copies"]) == 0
    assert "pages" not in capsys.readouterr().out
    small = ["--device", "cpu", "--compile-only", "--print-summary", "model.image_size", "64"]
    assert main(["run", "--data", str(data), *small]) == 0
    assert "Conv2d(5, 32" in capsys.readouterr().out


@pytest.mark.parametrize("format", ["shards", "yolo", "scanned shards"])
def test_an_export_keeps_the_channels(tmp_path, format):
    index = open_index(write_pages(tmp_path / "data"), "val")
    out = export({"val": index}, tmp_path / "out", format.split()[-1])
    if format == "scanned shards":
        (out / "shards.json").unlink()
    assert np.array_equal(first_image(out), BANDS)


def test_shrinking_an_export_never_drops_a_stated_band(tmp_path):
    write(tmp_path / "data/images/a.png", BANDS[..., :4].copy())
    write(tmp_path / "data/data.yaml", "train: images\nnames: [pear]\nchannels: 4\n")
    with pytest.raises(DataError, match=r"a\.png: max_side would reduce it"):
        export(open_index(tmp_path / "data"), tmp_path / "out", "shards", max_side=32)


def test_the_user_s_number_wins_and_resumes_an_earlier_run(tmp_path):
    data = write_pages(tmp_path)
    assert np.array_equal(first_image(data, {KEY: 3}), BANDS[..., :1].repeat(3, axis=2))
    with Loader(data, config(48)) as found, Loader(data, config(48, {KEY: 3})) as earlier:
        assert found.cfg.model.input_channels == 5
        with pytest.raises(DataError, match=r"set model\.input_channels to 3"):
            found.load_state_dict(earlier.state_dict())
        with pytest.raises(DataError, match=r"set model\.input_channels to 5"):
            earlier.load_state_dict(found.state_dict())
        with Loader(data, config(48, {KEY: 5})) as given:
            given.load_state_dict(found.state_dict())
            found.load_state_dict(state := given.state_dict())
            del state["run"]["input_channels"]  # Release 0.3.0 did not save it.
            given.load_state_dict(state)


def test_pages_that_nothing_explains_are_refused_unless_they_are_strays(tmp_path):
    data = write_pages(tmp_path, stated=None)
    with pytest.raises(DataError, match=r"a\.tiff has 5 grey pages.*input_channels to 5"):
        first_image(data)
    write(data / "images/val/b.png", texture(48, 48))
    assert first_image(data).shape == (48, 48, 3)


def test_datasets_that_disagree_are_refused(tmp_path):
    five, four = write_pages(tmp_path / "a"), write_pages(tmp_path / "b", 4, 4)
    with pytest.raises(DataError, match=KEY):
        first_image([five, four])
    grey, colour = write_pages(tmp_path / "c", 1, 1), write_pages(tmp_path / "d", 3, None)
    assert first_image(grey).shape == (48, 48, 1)
    with pytest.raises(DataError, match=f"'channels: 1'.*has colours. Set {KEY}"):
        first_image([grey, colour])
    with pytest.raises(DataError, match=r"a\.tiff does not fit: it has 4 bands.* is 5"):
        first_image(write_pages(tmp_path / "e", 4, 5))
