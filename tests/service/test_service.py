"""A RemoteLoader against a Loader, with servers in this process."""

import gc
import json
import os
import shutil
import warnings
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from functools import partial

import pytest
import torch

from tests.helpers import config, finish, loader_threads, python, spy_on_reads, write, write_dataset
from tests.service.serving import (
    SEVERAL_BLOCKS,
    ask,
    assert_same_batches,
    eventually,
    local_batches,
    remote,
    serving,
)
from yolo_data import DataError, DataWarning, Loader, ipu
from yolo_data.batch.spec import BatchSpec
from yolo_data.config import loader_settings
from yolo_data.pixels.decoder import HostDecoder
from yolo_data.service import RemoteLoader, fetcher
from yolo_data.service.protocol import Description, SampleOptions, decoded, encoded
from yolo_data.service.served_data import ServedData

pytestmark = pytest.mark.slow

pytest.importorskip("pyarrow.flight")
CFG = config(32)


@pytest.fixture(scope="module")
def small(tmp_path_factory):
    return write_dataset(tmp_path_factory.mktemp("small"), 23)


@pytest.fixture(scope="module")
def large(tmp_path_factory):
    return write_dataset(tmp_path_factory.mktemp("large"), SEVERAL_BLOCKS, (20, 33), ".bmp")


@pytest.fixture
def address(small):
    with serving(small, CFG) as address:
        yield address


def remote_batches(addresses, epochs=1, **arguments):
    with remote(addresses, **arguments) as loader:
        return [batch for _ in range(epochs) for batch in loader]


@pytest.mark.parametrize("servers", [1, 2])
@pytest.mark.parametrize(
    "arguments",
    [
        {},
        {"mode": "test", "batch_size": 5},
        {"batch_size": 1, "seed": 2**70},
        {"batch_size": 50},
        {"batch_size": 3, "rank": 2, "world_size": 3},
        {"mode": "test", "rank": 1, "world_size": 2},
    ],
)
def test_epochs_equal_a_local_loaders(small, address, servers, arguments):
    batches = remote_batches([address] * servers, 3, **arguments)
    assert_same_batches(batches, local_batches(small, CFG, 3, **arguments))


@pytest.mark.parametrize(
    "cfg",
    [
        config(640, {"model.micro_batch_size": 3}),  # Several messages to a batch.
        config(400, {"model.micro_batch_size": 7}),  # Whose last is short.
        config(33, {"model.uint_io": False, "model.input_channels": 1}),
        config(32, cache_data="ram"),
        config(32, cache_data="disk"),
        config(
            32,
            {"model.image_width": 48, "model.image_height": 24, "training.epochs": 2},
            mixup=0.5,
            cutout=0.5,
            close_mosaic=1,
            balance_classes=True,
        ),
    ],
)
def test_any_recipe_is_served(small, cfg):
    with serving(small, cfg) as address, remote([address] * 2) as loader:
        assert_same_batches([*loader, *loader], local_batches(small, cfg, 2))
        with Loader(small, cfg, device="cpu") as local:
            local.load_state_dict(loader.state_dict())
            assert local.epoch == 2


def test_each_renderer_serves_what_it_renders_locally(small, device):
    cfg = config(16, {"model.uint_io": False, "model.micro_batch_size": 2})
    shard = {"rank": 1, "world_size": 6}
    with serving(small, cfg, device, num_workers=1) as address:
        with RemoteLoader([address] * 2, device=device, buffer_gb=1e-9, **shard) as loader:
            batches = list(loader)
        eventually(lambda: ask(address, "statistics")["clients"] == 0)
    assert_same_batches(batches, local_batches(small, cfg, device=device, num_workers=1, **shard))


@pytest.mark.parametrize("device", ["cpu", "cuda"])
def test_a_client_gets_the_spec_that_a_local_loader_has(small, device):
    keys = {"model.uint_io": False, "dataset.fit": "stretch", "dataset.value_range": [0, 99]}
    cfg = config(32, {**keys, "dataset.mean": 0.4, "dataset.std": [0.1, 0.2, 0.3]})
    sent = encoded(ServedData(small, cfg, "cpu", 1).describe(SampleOptions("test", 3, 0, 0, 1)))
    spec = decoded(Description, sent, "server").spec_on(torch.device(device))
    assert spec == BatchSpec.from_settings(loader_settings(cfg), False, 3, device == "cuda")


def test_it_has_a_loaders_surface(small, address, monkeypatch):
    monkeypatch.setenv("RANK", "1")
    monkeypatch.setenv("WORLD_SIZE", "2")
    for mode, steps in (("train", 3), ("test", 6)):
        keywords = {
            "mode": mode,
            "device": "cpu",
            "transform": lambda batch: batch.indices.tolist(),
        }
        with RemoteLoader(address, **keywords) as loader, Loader(small, CFG, **keywords) as local:
            assert (len(loader), loader.batch_size, loader.device) == (steps, 4, local.device)
            assert loader.names == local.index.names
            loader.set_epoch(5), local.set_epoch(5)
            assert list(loader) == list(local)
            assert loader.state_dict() == local.state_dict()


def test_states_pass_between_local_and_remote_loaders(small, address):
    expected = local_batches(small, CFG, 2, seed=3)
    with remote(address, seed=3) as loader, Loader(small, CFG, device="cpu", seed=3) as local:
        batches = [batch for _, batch in zip(range(2), local)]
        loader.load_state_dict(json.loads(json.dumps(local.state_dict())))
        batches += loader
        batches += [batch for _, batch in zip(range(2), loader)]
        local.load_state_dict(loader.state_dict())
        assert_same_batches([*batches, *local], expected)
        with remote(address, seed=4) as other, pytest.raises(DataError, match="seed was 3"):
            other.load_state_dict(loader.state_dict())


def test_a_batch_is_the_callers_to_keep_and_to_write(small, address):
    expected, kept = local_batches(small, CFG, 4), []
    with remote(address) as loader:
        next(iter(loader)).images.zero_()  # A peek changes nothing.
        for number, batch in enumerate(batch for _ in range(4) for batch in loader):
            if number % 2:
                kept.append(batch)
                continue
            for tensor in batch:
                assert tensor.is_contiguous() and tensor.numpy().flags.writeable
                tensor.fill_(7)
    assert_same_batches(kept, expected[1::2])


def test_servers_share_an_epoch_and_decode_each_image_about_once(large, monkeypatch):
    expected, reads = local_batches(large, CFG, batch_size=8), []
    # Stop at the epoch's end, so that no work for the next one is counted.
    claim = fetcher.Dispatch.claim

    def claim_in_epoch(*arguments):
        chosen = claim(*arguments)
        return chosen if chosen and chosen.first < len(expected) else None

    monkeypatch.setattr(fetcher.Dispatch, "claim", claim_in_epoch)
    spy_on_reads(monkeypatch, lambda _, image_id: reads.append(image_id))
    with serving(large, CFG) as first, serving(large, CFG) as second:
        with remote([first, second], batch_size=8) as loader:
            batches = iter(loader)
            head = next(batches)
            eventually(lambda: all(ask(each, "statistics")["batches"] for each in (first, second)))
            assert_same_batches([head, *batches], expected)
        sent = [ask(each, "statistics")["batches"] for each in (first, second)]
    assert min(sent) >= 40 and sum(sent) <= len(expected)
    assert SEVERAL_BLOCKS <= len(reads) <= 1.05 * SEVERAL_BLOCKS


def test_a_client_that_pauses_holds_no_more_than_its_buffer(large):
    batch_bytes = 8 * (3 * 32 * 32 + 300 * 20 + 24)
    options = {"batch_size": 8, "buffer_gb": 20.5 * batch_bytes / 1e9}
    with serving(large, CFG) as address, remote([address] * 3, **options) as loader:
        batches = iter(loader)
        next(batches)
        eventually(lambda: ask(address, "statistics")["batches"] >= 21)
        # The others have begun to decode their blocks, and another client is not held up.
        eventually(lambda: ask(address, "statistics")["clients"] == 3)
        assert ask(address, "statistics")["bytes"] == 21 * batch_bytes
        expected = local_batches(large, CFG, batch_size=64)
        assert_same_batches(remote_batches(address, batch_size=64), expected)


def test_eight_clients_share_one_cache_and_each_gets_its_own_batches(small, monkeypatch):
    cfg = config(32, {"dataset.test.cache_data": "ram"}, cache_data="ram")
    orders = [
        {"mode": ("train", "test")[seed % 2], "seed": seed, "batch_size": seed + 1}
        for seed in range(8)
    ]
    with serving(small, cfg) as address, ThreadPoolExecutor(8) as threads:
        results = list(threads.map(lambda order: remote_batches(address, 3, **order), orders))
        with monkeypatch.context() as patch:
            patch.setattr(HostDecoder, "decode", None)
            again = remote_batches(address, 3, seed=99)
    for order, batches in zip([*orders, {"seed": 99}], [*results, again]):
        assert_same_batches(batches, local_batches(small, CFG, 3, **order))


def warnings_and_error(loader):
    with warnings.catch_warnings(record=True) as caught, loader:
        warnings.simplefilter("always", DataWarning)
        try:
            outcome = [batch.labels.tolist() for batch in loader]
        except DataError as error:
            outcome = str(error)
    return [str(each.message) for each in caught], outcome, loader.boxes_cut


@pytest.mark.parametrize("lost", [2, 12])
def test_cut_boxes_and_lost_images_are_reported_as_locally(small, tmp_path, lost):
    data = shutil.copytree(small, tmp_path / "données")
    cfg = config(32, {"dataset.max_bbox_per_scale": 2})
    with serving(data, cfg) as address:
        local = Loader(data, cfg, device="cpu")
        for file in sorted((data / "images").iterdir())[:lost]:
            file.write_bytes(b"spoilt")
        messages, outcome, boxes_cut = warnings_and_error(remote(address))
        assert (messages, outcome, boxes_cut) == warnings_and_error(local)
    assert boxes_cut and len(messages) == (1 if lost > 10 else 1 + lost)
    assert ("too many" in outcome) == (lost > 10)


@pytest.mark.parametrize(
    ("split", "mode", "other"), [("train", "train", "test"), ("val", "test", "train")]
)
def test_a_missing_split_is_refused_to_that_client_alone(tmp_path, split, mode, other):
    write_dataset(tmp_path / split, 5)
    with serving(tmp_path, CFG) as address:
        assert ask(address, "health")["modes"] == [mode]
        with pytest.raises(DataError, match=f"Mode '{other}' is not served.* has no '.*' split"):
            remote(address, mode=other)
        expected = local_batches(tmp_path, CFG, mode=mode)
        assert_same_batches(remote_batches(address, mode=mode), expected)


def test_unlabelled_images_are_served_in_test_mode_and_nothing_is_an_error(small, tmp_path):
    shutil.copytree(small / "images", tmp_path / "photos")
    with ExitStack() as stack:
        with pytest.warns(DataWarning, match="no boxes to train on"):
            address = stack.enter_context(serving(tmp_path / "photos", CFG))
        assert len(remote_batches(address, mode="test")) == 6
        with pytest.raises(DataError, match="absent"):
            stack.enter_context(serving(tmp_path / "absent", CFG))


@pytest.mark.parametrize(
    ("cfg", "change", "difference"),
    [
        (config(32, fliplr=0.25), None, "fliplr is 0.5 and 0.25"),
        (config(32, {"model.uint_io": False}), None, "spec.image_dtype is"),
        (config(32, {"model.input_channels": 1}), None, "spec.channels is"),
        (CFG, ("labels/0003.txt", "3 0.5 0.5 0.1 0.1"), "dataset is"),
        (CFG, ("classes.txt", "".join(f"c{n}\n" for n in range(23))), "names is"),
    ],
)
def test_servers_that_differ_are_refused(small, address, tmp_path, cfg, change, difference):
    data = shutil.copytree(small, tmp_path / "moved")
    if change:
        write(data / change[0], change[1])
    with serving(data, cfg) as other, pytest.raises(DataError) as caught:
        remote_batches([address, other], 50)
    assert "serve different batches" in str(caught.value)
    assert difference in str(caught.value).replace("0.25 and 0.5", "0.5 and 0.25")


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"addresses": []}, "at least one"),
        ({"addresses": "127.0.0.1:8815"}, "An address is grpc://HOST:PORT"),
        ({"addresses": "grpc://127.0.0.1:88150"}, "An address is"),
        ({"addresses": 8815}, "An address is"),
        ({"addresses": "grpc://hu/sh@127.0.0.1:1"}, r"PORT, with no token in it\.$"),
        ({"addresses": "grpc://127.0.0.1:1?token=hush"}, r"PORT, with no token in it\.$"),
        ({"mode": "eval"}, "mode must be"),
        ({"batch_size": 0}, "batch_size must be"),
        ({"seed": -1}, "seed must be"),
        ({"rank": 2, "world_size": 2}, "rank must be"),
        ({"device": "cuda:99"}, "Cannot use the device"),
        ({"device": "ipu"}, "device must be"),
        ({"timeout": float("nan")}, "timeout must be"),
        ({"buffer_gb": "1"}, "buffer_gb must be"),
        ({"tls_roots": "absent.pem"}, "Cannot read absent.pem"),
        ({"tls_roots": __file__}, "holds no PEM certificate"),
    ],
)
def test_bad_arguments_are_named(arguments, message):
    with pytest.raises(DataError, match=message):
        RemoteLoader(**{"addresses": "grpc://127.0.0.1:1", **arguments})


@pytest.mark.parametrize("ending", ["close", "break", "drop"])
def test_every_ending_stops_the_threads_on_both_sides(address, ending):
    loader = remote([address] * 2)
    for _ in loader:
        if ending == "break":
            break
    if ending == "close":
        loader.close()
        with pytest.raises(DataError, match="closed"):
            next(iter(loader))
    elif ending == "drop":
        del loader
        gc.collect()
    eventually(lambda: [thread.name for thread in loader_threads()] == ["yolo_data-expiry"])
    assert ask(address, "statistics")["reserved_bytes"] == 0


def test_a_forked_copy_says_so_and_does_not_hang(address, monkeypatch):
    with remote(address) as loader, monkeypatch.context() as patch:
        patch.setattr(os, "getpid", lambda: -1)
        with pytest.raises(DataError, match="fork"):
            next(iter(loader))


@pytest.mark.parametrize("asynchronous", [False, True])
def test_it_feeds_an_ipu(small, address, poptorch, asynchronous):
    options = poptorch.Options().deviceIterations(3)
    make_loader = partial(RemoteLoader, address, device="cpu", seed=5)
    with ipu.wrap(make_loader, options, micro_batch_size=2, asynchronous=asynchronous) as loader:
        batches = [type(batch)(*map(torch.clone, batch)) for _ in range(2) for batch in loader]
    assert_same_batches(batches, local_batches(small, CFG, 2, batch_size=6, seed=5))


def test_pyarrow_and_ray_are_imported_only_on_use():
    script = """
import sys, yolo_data.cli, yolo_data.service
assert not {"pyarrow", "ray"} & set(sys.modules)
sys.modules["pyarrow"] = None
sys.exit(yolo_data.cli.main(["serve", "--data", "unused"]))
"""
    status, _, errors = finish(python("-c", script))
    assert status == 1 and errors.startswith("error:") and "yolo_data[service]" in errors
