"""Val is never made up from training data, and training reads no val unless it is told to."""

import shutil
import warnings

import pytest

from tests.helpers import config, write, write_dataset
from tests.reading import writers as formats
from tests.service.serving import serving
from yolo_data import DataError, Dataset, Loader, mix, open_index
from yolo_data.cli import main
from yolo_data.detect import Evaluator
from yolo_data.export import export
from yolo_data.service import RemoteLoader

CFG = config(32)
NO_VAL = r'no \'val\' split.*dataset\.val_fraction.*mode="test"'


@pytest.fixture(scope="module")
def unsplit(tmp_path_factory):
    return write_dataset(tmp_path_factory.mktemp("data") / "orchard", 8)


def paths_read(data, mode, cfg=CFG):
    with Loader(data, cfg, mode=mode, device="cpu") as loader:
        return loader.index.paths()


@pytest.mark.parametrize("form", ["yolo", "coco", "shards", "index", "mix"])
def test_a_dataset_without_splits_has_no_val_but_test_mode_reads_it(unsplit, tmp_path, form):
    data = open_index(unsplit)
    if form == "mix":
        data = [export(data.select(images=half), tmp_path / str(half[0])) for half in ([0], [1])]
    elif form != "index":
        data = export(data, tmp_path / "out", form)
    for opening in (
        lambda: open_index(data, "val"),
        lambda: open_index(data, "valid"),
        lambda: paths_read(data, "val"),
        lambda: Dataset(data, CFG, "val"),
    ):
        with pytest.raises(DataError, match=NO_VAL):
            opening()
    with pytest.raises(DataError, match="no 'vla' split"):
        open_index(data, "vla")
    with warnings.catch_warnings():
        warnings.filterwarnings("error", "Train and val")
        assert paths_read(data, "test") == paths_read(data, "train") == open_index(data).paths()
        assert len(Dataset(data, CFG, "test")) == len(open_index(data))
        Evaluator(data, CFG)


def test_val_fraction_makes_a_val_that_training_never_sees(unsplit):
    cfg = config(32, {"dataset.val_fraction": 0.4})
    train, val, test = (paths_read(unsplit, mode, cfg) for mode in ("train", "val", "test"))
    assert val == test and sorted(train + val) == open_index(unsplit).paths()


@pytest.mark.parametrize("name", ["val", "Orchard-valid", "Orchard_val.zip", "my_val.txt"])
def test_what_is_called_val_is_val_and_is_trained_on_only_by_choice(unsplit, tmp_path, name):
    data = tmp_path / name
    if name.endswith(".zip"):
        shutil.make_archive(str(data.with_suffix("")), "zip", unsplit)
    elif name.endswith(".txt"):
        write(data, "\n".join(open_index(unsplit).paths()))
    else:
        shutil.copytree(unsplit, data)
    assert len(paths_read(data, "val")) == len(open_index(data, "val")) == 8
    for given in (data, open_index(data), [data, unsplit]):
        with pytest.raises(DataError, match=r"dataset\.val_fraction.*dataset\.train_on_val"):
            paths_read(given, "train")
    assert len(paths_read(data, "train", config(32, {"dataset.train_on_val": True}))) == 8
    assert 0 < len(paths_read(data, "train", config(32, {"dataset.val_fraction": 0.4}))) < 8


@pytest.mark.parametrize("name", ["test", "crash_test", "train_station", "valley"])
def test_other_names_are_trained_on_and_are_no_val(unsplit, tmp_path, name):
    data = shutil.copytree(unsplit, tmp_path / name)
    assert len(paths_read(data, "train")) == 8
    with pytest.raises(DataError, match=NO_VAL):
        paths_read(data, "val")


def test_a_list_goes_by_its_own_name_and_else_by_its_images(tmp_path):
    formats.ultralytics(tmp_path)
    paths = open_index(tmp_path, "val").paths()
    assert paths_read(write(tmp_path / "mine.txt", "\n".join(paths)), "val") == paths
    assert paths_read(write(tmp_path / "my_train.txt", "\n".join(paths)), "train") == paths


def test_a_key_says_which_file_is_val(unsplit, tmp_path):
    file = write(tmp_path / "5k.txt", "\n".join(open_index(unsplit).paths()))
    assert len(open_index(file, "val", {"dataset.test.file": "5k.txt"})) == 8


def test_an_index_that_the_user_chose_serves_any_mode(unsplit, tmp_path):
    index = open_index(unsplit)
    assert len(paths_read(index.select(images=[0, 1]), "val")) == 2
    train, val = index.split(0.4)
    assert paths_read(val, "val") == val.paths()
    with pytest.raises(DataError, match="train_on_val"):
        paths_read(mix([train, val]), "train")
    with_test = export({"train": train, "test": val}, tmp_path / "out")
    assert len(paths_read(open_index(with_test, "test"), "val")) == len(val)


def test_a_dataset_without_splits_stays_out_of_the_val_of_a_mix(unsplit, tmp_path):
    train, val = open_index(unsplit).split(0.4)
    data = [unsplit, export({"train": train, "val": val}, tmp_path / "out")]
    with pytest.warns(UserWarning, match="left out of the mix's 'val'"):
        assert len(paths_read(data, "val")) == len(paths_read(data, "test")) == len(val)


def test_a_server_refuses_val_mode_without_a_val(unsplit):
    pytest.importorskip("pyarrow.flight")
    with serving(unsplit, CFG) as address:
        RemoteLoader(address, mode="test", device="cpu").close()
        with pytest.raises(DataError, match=NO_VAL):
            RemoteLoader(address, mode="val", device="cpu")
    _, val = open_index(unsplit).split(0.4)
    with serving(val, CFG) as address, RemoteLoader(address, mode="val", device="cpu") as loader:
        assert sum(int((batch.indices >= 0).sum()) for batch in loader) == len(val)


def test_commands_follow_the_modes_and_may_look_at_val_in_train_mode(unsplit, tmp_path, capsys):
    def preview(data, mode):
        words = ["--data", data, "--mode", mode, "--out", tmp_path / f"{mode}.png"]
        return main(["preview", *map(str, words), "--device", "cpu", "model.image_size", "32"])

    assert preview(unsplit, "test") == 0 and preview(unsplit, "val") != 0
    assert "dataset.val_fraction" in capsys.readouterr().err
    assert preview(shutil.copytree(unsplit, tmp_path / "val"), "train") == 0
    assert main(["check", str(unsplit)]) == 0 and "has no val" in capsys.readouterr().out


@pytest.mark.parametrize("format", ["yolo", "coco", "shards"])
def test_an_export_of_val_is_val_and_can_be_previewed(unsplit, tmp_path, format):
    data, out = shutil.copytree(unsplit, tmp_path / "Orchard-val"), tmp_path / "out"
    assert main(["export", str(data), "--out", str(out), "--format", format]) == 0
    assert len(paths_read(out, "val")) == 8
    with pytest.raises(DataError, match="no 'train' split"):
        paths_read(out, "train")
    words = [str(out), "--out", str(tmp_path / "a.png"), "--device", "cpu"]
    assert main(["preview", *words, "model.image_size", "32"]) == 0
