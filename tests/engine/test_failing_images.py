"""When failed images stop a run, and what becomes of files that change while loaders are open."""

import os
import pickle
import shutil

import pytest
import torch
from PIL import Image

from tests.helpers import assert_same, config, joined, one_epoch, texture, write, write_dataset
from tests.service.serving import serving
from tests.storage.stores import web  # noqa: F401
from yolo_data import DataError, Dataset, DataWarning, Loader, from_records, open_index
from yolo_data.pixels import ram_cache
from yolo_data.pixels.decoder import HostDecoder
from yolo_data.storage import files
from yolo_data.storage.stores.protocol import stamp_from_version

TOO_MANY = r"\.jpg cannot be decoded: .* At least \d+ of {} images have failed"
TRUSTING = {"dataset.trust_cache": True, "dataset.test.cache_data": "ram"}
quietly = pytest.mark.filterwarnings("ignore::yolo_data.DataWarning")


def damaged_dataset(folder, count, damaged):
    """The first files are cut short, which the scan does not see."""
    for file in sorted((write_dataset(folder, count, (60, 80), ".jpg") / "images").iterdir())[
        :damaged
    ]:
        write(file, file.read_bytes()[:-300])
    return folder


def repaint(file):
    write(file, texture(*Image.open(file).size, seed=99))


@quietly
@pytest.mark.parametrize(("count", "tolerated"), [(1, 0), (3, 0), (8, 2), (20, 5), (60, 10)])
def test_a_loader_stops_at_a_large_share(tmp_path, count, tolerated):
    one_epoch(damaged_dataset(tmp_path, count, tolerated), config(32))
    with pytest.raises(DataError, match=TOO_MANY.format(count)):
        one_epoch(damaged_dataset(tmp_path, count, tolerated + 1), config(32))


@quietly
def test_a_rank_that_sees_one_image_stops_only_if_the_dataset_is_bad(tmp_path):
    share = {"mode": "test", "batch_size": 1, "rank": 0, "world_size": 16}
    one_epoch(damaged_dataset(tmp_path, 16, 4), config(32), **share)
    with pytest.raises(DataError, match=TOO_MANY.format(16)):
        one_epoch(damaged_dataset(tmp_path, 16, 8), config(32), **share)


@quietly
def test_workers_that_see_few_images_each_stop(tmp_path):
    dataset = Dataset(damaged_dataset(tmp_path, 8, 8), config(32), "test")
    with pytest.raises(DataError, match=TOO_MANY.format(8)):
        list(torch.utils.data.DataLoader(dataset, sampler=range(4), num_workers=2))


@pytest.mark.slow
@quietly
@pytest.mark.parametrize(("keys", "world_size"), [({}, 8), ({"dataset.tile_size": 32}, 1)])
def test_the_client_of_a_server_stops(tmp_path, keys, world_size):
    service = pytest.importorskip("yolo_data.service")
    pytest.importorskip("pyarrow.flight")
    share = {"mode": "test", "batch_size": 1, "rank": 0, "world_size": world_size}
    with serving(damaged_dataset(tmp_path, 8, 8), config(32, keys)) as address:
        loader = service.RemoteLoader([address], device="cpu", **share)
        with loader, pytest.raises(DataError, match=TOO_MANY.format(r"\d+")):
            list(loader)


@quietly
def test_one_bad_file_costs_few_further_decodes(tmp_path, monkeypatch):
    dataset, reads = Dataset(damaged_dataset(tmp_path, 40, 1), config(32), "test"), []
    read = HostDecoder.read
    monkeypatch.setattr(HostDecoder, "read", lambda self, i: reads.append(i) or read(self, i))
    dataset[0], dataset[0]
    assert len(reads) <= 2 + 17


def test_a_file_that_is_touched_or_copied_anew_is_the_same(tmp_path):
    data = write_dataset(tmp_path / "data", 4, suffix=".jpg")
    expected = one_epoch(data, config(32))
    with Loader(data, config(32), device="cpu") as loader:
        os.utime(data / "images/0001.jpg", (1e9, 1e9))
        os.replace(shutil.copy(data / "images/0002.jpg", tmp_path), data / "images/0002.jpg")
        assert_same(joined(loader), expected)


@pytest.mark.parametrize("source", ["folder", "web", "records"])
def test_a_replaced_image_is_used_only_with_labels_that_are_read_anew(tmp_path, source, request):
    data = write_dataset(tmp_path / "data", 8)
    if source == "web":
        place = f"{request.getfixturevalue('web').url}/data"

    def opened():
        if source != "records":
            return open_index(place if source == "web" else data)
        paths = sorted((data / "images").iterdir())
        classes = [(data / f"labels/{path.stem}.txt").read_text().split()[0] for path in paths]
        records = [
            {"image": path, "boxes": [[1, 1, 30, 30]], "classes": [int(class_id)]}
            for path, class_id in zip(paths, classes)
        ]
        return from_records(records, list("abcdefghijk"))

    index = opened()
    repaint(data / "images/0003.png")
    write(data / "labels/0003.txt", "10 0.5 0.5 0.5 0.5\n")
    with pytest.warns(DataWarning, match="0003.png.*its file has changed"):
        batch = one_epoch(index, config(32), mode="test")
    assert not batch.mask()[3].any() and (batch.images[3] == 114).all()
    with pytest.warns(DataWarning, match="0003.png.*its file has changed"):
        assert not Dataset(index, config(32), "test")[3][1].any()
    assert one_epoch(opened(), config(32), mode="test").classes()[3, 0] == 10


def test_a_trusting_loader_joins_no_cache_of_old_pixels(tmp_path):
    data, cfg = write_dataset(tmp_path, 8), config(32, TRUSTING)
    with Loader(data, cfg, mode="test", device="cpu") as first:
        old = joined(first)
        repaint(data / "images/0003.png")
        with pytest.warns(DataWarning, match="0003.png.*has changed"):
            assert not one_epoch(data, cfg, mode="test").images[3].equal(old.images[3])


def test_trusting_ranks_share_only_with_their_counterparts(tmp_path, monkeypatch):
    index = open_index(write_dataset(tmp_path, 1), cfg=config(32, TRUSTING))

    def scopes_in_new_process(port, world_size):
        monkeypatch.setenv("MASTER_PORT", port)
        ram_cache._times_opened.clear()
        return [ram_cache.sharing_scope(index, world_size) for _ in range(2)]

    rank, other_rank = (scopes_in_new_process("1", 2) for _ in range(2))
    strangers = [*scopes_in_new_process("2", 2), *scopes_in_new_process("1", 1)]
    assert rank == other_rank and len({*rank, *strangers}) == 6


def test_a_copy_of_a_trusting_dataset_joins_its_cache(tmp_path):
    data = write_dataset(tmp_path, 8)
    dataset = Dataset(data, config(32, TRUSTING), "test")
    expected = dataset[3][0]
    (data / "images/0003.png").unlink()
    assert pickle.loads(pickle.dumps(dataset))[3][0].equal(expected)


@pytest.mark.parametrize("kind", ["ram", "disk"])
@pytest.mark.parametrize("version", [None, ""])
def test_a_file_without_a_version_is_new_at_every_open(tmp_path, monkeypatch, kind, version):
    def unversioned(storage, path):
        return stamp_from_version(stamp_of(storage, path)[0], version)

    stamp_of = files.Storage.stamp_of
    monkeypatch.setattr(files.Storage, "stamp_of", unversioned)
    data, cfg = (
        write_dataset(tmp_path, 4, suffix=".bmp"),
        config(32, {"dataset.test.cache_data": kind}),
    )
    with Loader(data, cfg, mode="test", device="cpu") as first:
        old = joined(first)
        repaint(data / "images/0003.bmp")  # Neither file changes its size.
        write(data / "labels/0003.txt", "1" + (data / "labels/0003.txt").read_text()[1:])
        new = one_epoch(data, cfg, mode="test")
    assert not new.images[3].equal(old.images[3]) and new.classes()[3, 0] == 1
