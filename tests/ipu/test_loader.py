"""IpuLoader, through the double of PopTorch, against the plain Loader."""

import multiprocessing
import os
import signal
import sys
import warnings
from itertools import islice, zip_longest

import pytest
import torch

from tests.helpers import assert_same, config, joined, loader_threads, write, write_dataset
from yolo_data import DataError, DataWarning, Loader
from yolo_data.ipu import IpuLoader

IMAGES = 19
KEYS = {
    "model.micro_batch_size": 1,
    "ipuopts.device_iterations": 2,
    "ipuopts.gradient_accumulation": 2,
}
pytestmark = pytest.mark.usefixtures("poptorch")
both_ways = pytest.mark.parametrize("asynchronous", [True, False], ids=["async", "sync"])


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    return write_dataset(tmp_path_factory.mktemp("data"), IMAGES)


def kept(batch):
    return batch._replace(images=batch.images.clone())


def epoch_of(loader):
    return joined([kept(batch) for batch in loader])


@pytest.mark.slow
@both_ways
def test_it_follows_the_plain_loader_through_epochs_breaks_and_resuming(data, asynchronous, capfd):
    cfg = config(32, KEYS)
    ours = IpuLoader(data, cfg, seed=3, asynchronous=asynchronous, borrowed=["images"])
    cfg.model.image_size = 48  # Too late to matter, though the child has yet to start.
    with ours, Loader(data, config(32), device="cpu", batch_size=4, seed=3) as plain:
        assert (ours.batch_size, len(ours), len(ours.index)) == (4, 5, IMAGES)
        ours.set_epoch(7), plain.set_epoch(7)
        first, second = epoch_of(ours), epoch_of(ours)
        assert_same(first, joined(plain)), assert_same(second, joined(plain))
        assert not torch.equal(first.indices, second.indices)
        assert first.first_class == 1 and first.images.dtype == torch.uint8

        generator = torch.Generator().manual_seed(0)
        for _ in range(25):
            move, epoch, count = torch.randint(1, 7, (3,), generator=generator).tolist()
            if move <= 3:
                ours.set_epoch(epoch), plain.set_epoch(epoch)
            elif move <= 5:
                state = ours.state_dict()
                ours.load_state_dict(plain.state_dict()), plain.load_state_dict(state)
            for batch, expected in islice(zip_longest(ours, plain), count):
                assert_same(batch, expected)
            assert ours.state_dict() == plain.state_dict()

        ours.set_epoch(20), plain.set_epoch(20)
        for step, (batch, expected) in enumerate(zip(ours, plain)):
            assert_same(batch, expected)
            if step == 2:  # A peek in the middle of a pass.
                assert_same(next(iter(ours)), next(iter(plain)))
    assert not multiprocessing.active_children() and not loader_threads()
    assert capfd.readouterr().err.count("yolo_data:") == 2
    with pytest.raises(DataError, match="closed"):
        next(iter(ours))


def test_evaluation_sees_every_image_and_its_batches_may_be_kept(data):
    cfg = config(320, {**KEYS, "model.uint_io": False, "model.precision": "mixed"})
    with IpuLoader(data, cfg, mode="test") as loader:
        assert loader.batch_size == 2  # Inference accumulates no gradients.
        whole = joined(list(loader))
    with Loader(data, cfg, mode="test", device="cpu", batch_size=2) as plain:
        expected = joined(plain)
    assert whole.indices.tolist() == [*range(IMAGES), -1] and whole.first_class == 0
    assert whole.images.dtype == torch.float16
    assert_same(whole, expected._replace(images=expected.images.half()))


def test_image_weights_reach_the_child_as_they_were_given(data):
    weights = torch.arange(IMAGES) % 2
    ours = IpuLoader(data, config(32, KEYS), image_weights=weights)
    with ours, Loader(data, config(32), device="cpu", batch_size=4, image_weights=weights) as plain:
        weights.fill_(1)
        epoch = epoch_of(ours)
        assert_same(epoch, joined(plain))
    assert (epoch.indices % 2 == 1).all()


def test_single_precision_keeps_float32(data):
    cfg = config(32, {"model.uint_io": False, "model.precision": "single"})
    with IpuLoader(data, cfg, asynchronous=False) as loader:
        assert next(iter(loader)).images.dtype == torch.float32


@pytest.mark.parametrize("mode", ["train", "test"])
def test_processes_under_mpirun_share_the_epoch(data, mode, monkeypatch):
    monkeypatch.setenv("OMPI_COMM_WORLD_SIZE", "3")
    shares = []
    for rank in range(3):
        monkeypatch.setenv("OMPI_COMM_WORLD_RANK", str(rank))
        is_async = rank == 1 and mode == "train"
        with IpuLoader(data, config(32), mode=mode, asynchronous=is_async) as loader:
            shares.append(epoch_of(loader).indices.tolist())
    assert [len(share) for share in shares] == [8, 8, 8]
    assert sorted([*shares[0], *shares[1], *shares[2]][:IMAGES]) == [*range(IMAGES)]


def test_warnings_and_counts_come_back_even_from_discarded_batches(tmp_path):
    data = write_dataset(tmp_path, 8)
    cfg = config(32, {"dataset.max_bbox_per_scale": 1, "model.micro_batch_size": 2})
    ours = IpuLoader(data, cfg, mode="test")
    plain = Loader(data, cfg, mode="test", device="cpu")
    broken = data / "images" / "0002.png"  # In the second batch, which a peek discards.
    content = broken.stat()
    write(broken, broken.read_bytes()[:100].ljust(content.st_size, b"\0"))
    os.utime(broken, ns=(content.st_atime_ns, content.st_mtime_ns))
    texts = []
    for loader in (ours, plain):
        with loader, warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            next(iter(loader))
            assert len([*loader, *loader]) == 8
        messages = [str(item.message) for item in caught if item.category is DataWarning]
        texts.append([text.partition(":")[0] for text in messages])  # The child scans later.
    assert texts[0] == texts[1] and len(texts[0]) == 2
    assert ours.boxes_cut == plain.boxes_cut > 0


@both_ways
def test_a_small_dataset_of_damaged_images_stops_it(tmp_path, asynchronous):
    for file in (write_dataset(tmp_path, 8, suffix=".jpg") / "images").iterdir():
        write(file, file.read_bytes()[:-300])
    loader = IpuLoader(tmp_path, config(32), asynchronous=asynchronous)
    with loader, pytest.raises(DataError, match="of 8 images have failed"):
        list(loader)


def test_a_dataset_that_changes_before_the_child_reads_it_is_refused(tmp_path):
    with IpuLoader(write_dataset(tmp_path, 4), config(32)) as loader:
        write_dataset(tmp_path, 5)
        with pytest.raises(DataError, match="dataset was '4 images"):
            next(iter(loader))


def test_the_child_survives_ctrl_c_is_replaced_when_killed_and_ends_with_the_loader(data):
    loader = IpuLoader(data, config(32))
    first = kept(next(iter(loader)))
    (child,) = multiprocessing.active_children()
    os.kill(child.pid, signal.SIGINT)
    assert len([*loader]) == 5 and child.is_alive()

    loader.set_epoch(0)
    with pytest.raises(RuntimeError, match="ended without a report"):
        for _ in loader:
            child.kill(), child.join()
    loader.set_epoch(0)
    assert_same(next(iter(loader)), first)
    (child,) = multiprocessing.active_children()
    child.kill(), child.join()
    assert_same(next(iter(loader)), first)
    del loader
    assert not multiprocessing.active_children()


def test_bad_input_is_refused_before_any_child_starts(data, tmp_path, poptorch):
    for arguments, message in [
        ({"data": tmp_path / "absent"}, "absent"),
        ({"mode": "eval"}, "mode must be"),
        ({"micro_batch_size": 0}, "micro_batch_size must be"),
        ({"options": config()}, "must be a poptorch.Options, not a ConfigNode"),
        ({"options": poptorch.Options(), "cfg": 5}, "cfg must be"),
    ]:
        with pytest.raises(DataError, match=message):
            IpuLoader(**{"data": data, "cfg": config(32), **arguments})
    with IpuLoader(data, config(32)) as loader:
        loader.options.deviceIterations(2)
        with pytest.raises(DataError, match="changed since the loader was made"):
            next(iter(loader))


def test_without_the_sdk_the_error_says_where_to_get_it(data, monkeypatch):
    monkeypatch.setitem(sys.modules, "poptorch", None)
    with pytest.raises(DataError, match="Poplar SDK"):
        IpuLoader(data)
