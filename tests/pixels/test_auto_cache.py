"""`cache_data: auto` holds every image or none, and never gets in the way."""

import errno
import fcntl
import logging
import os
import pickle
import resource
import subprocess
import sys

import numpy as np
import pytest
from yacs.config import CfgNode

from tests.helpers import (
    assert_same,
    config,
    joined,
    one_epoch,
    python,
    texture,
    write,
    write_dataset,
)
from tests.pixels.ram_caches import cache_count
from yolo_data import Dataset, from_records, load_config, open_index
from yolo_data.cli import main
from yolo_data.pixels import budget, ram_cache, segments

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="only Linux shares the cache")
COUNT, SIDE = 8, 200
ALL_BYTES = COUNT * SIDE * SIDE * 3
AUTO, OFF = config(SIDE, cache_data="auto"), config(SIDE)


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    return write_dataset(tmp_path_factory.mktemp("data"), COUNT, sides=(SIDE, SIDE + 1))


@pytest.fixture
def set_free(monkeypatch):
    """Return a function that gives the host free memory for so many copies of the dataset."""
    return lambda copies: monkeypatch.setattr(
        ram_cache, "free_host_memory", lambda: copies * ALL_BYTES
    )


def failing(number):
    def fail(*arguments):
        raise OSError(number, os.strerror(number))

    return fail


def is_cached(loader):
    caches = loader._stages.caches
    count = (caches.store or caches.resident).count
    assert count in (0, len(loader.index))
    return count > 0


def test_training_decodes_each_image_once_and_says_so(data, open_loader, decoded, caplog):
    uncached = open_loader(data, OFF)
    expected = [joined(uncached) for _ in range(3)]
    uncached.close()
    decoded.clear()
    caplog.clear()
    with caplog.at_level(logging.INFO, "yolo_data"):
        loader = open_loader(data, AUTO)
    for epoch in expected:
        assert_same(joined(loader), epoch)
    assert sorted(decoded) == list(range(COUNT))
    (summary,) = caplog.messages
    assert summary.startswith("8 images") and summary.endswith("cached in RAM, and take 1 MB.")


def test_it_is_the_default_of_train_mode_alone(data, open_loader, tmp_path):
    for cfg in (None, {"model.image_size": 64}, "training-detr", write(tmp_path / "a.yaml", "{}")):
        assert is_cached(open_loader(data, cfg))
    assert not is_cached(open_loader(data, OFF))
    assert not is_cached(open_loader(open_index(data), AUTO, mode="test"))
    assert is_cached(
        open_loader(open_index(data), {"dataset.test.cache_data": "auto"}, mode="test")
    )
    Dataset(data, AUTO, "train")  # It gives no warning that the key is idle.


def test_yacs_merges_a_switch_over_the_default():
    by_list, by_node = load_config(), load_config().clone()
    by_list.merge_from_list(["dataset.train.cache_data", "False", "dataset.test.cache_data", "ram"])
    by_node.merge_from_other_cfg(CfgNode({"dataset": {"train": {"cache_data": True}}}))
    assert (by_list.dataset.train.cache_data, by_list.dataset.test.cache_data) == (False, "ram")
    assert (by_node.dataset.train.cache_data, by_node.dataset.test.cache_data) == (True, False)


def test_yacs_merges_into_a_users_own_sections_and_into_borrowed_ones(tmp_path):
    file = tmp_path / "changes.yaml"
    file.write_text("optimiser: {rate: 0.2}\nmodel: {image_size: 64}")
    extended, borrowing = load_config(), CfgNode()
    borrowing.model = load_config().model
    for cfg in (extended, borrowing):
        cfg.optimiser = CfgNode({"rate": 0.1})
        cfg.merge_from_file(str(file))
        assert (cfg.optimiser.rate, cfg.model.image_size) == (0.2, 64)


def test_a_merge_that_fails_leaves_a_config_that_works():
    cfg = load_config()
    with pytest.raises(AssertionError, match="Non-existent key"):
        cfg.merge_from_list(["model.typo", 1, "dataset.train.cache_data", False])
    assert cfg.dataset.train.cache_data in ("auto", False)


def test_a_state_resumes_with_or_without_it(data, open_loader):
    uncached, cached = open_loader(data, OFF), open_loader(data, AUTO)
    list(uncached)
    cached.load_state_dict(uncached.state_dict())
    assert_same(joined(cached), joined(uncached))


@pytest.mark.parametrize(("copies", "fits"), [(3.99, False), (4, True)])
def test_all_images_must_fit_in_a_quarter(data, open_loader, set_free, copies, fits):
    set_free(copies)
    loader = open_loader(data, AUTO)
    assert is_cached(loader) == fits and cache_count() == fits
    assert ("do not fit in a quarter" in loader._stages.caches.choice) != fits


def test_the_budget_is_a_further_limit(data, open_loader):
    assert not is_cached(
        open_loader(data, config(SIDE, {"dataset.cache_budget_gb": 0.0009}, cache_data="auto"))
    )
    assert is_cached(
        open_loader(data, config(SIDE, {"dataset.cache_budget_gb": 0.001}, cache_data="auto"))
    )


def test_ranks_share_one_copy_even_if_memory_has_gone_since_the_first(data, open_loader, set_free):
    for rank, copies in enumerate([4, 3, 2]):
        set_free(copies)
        assert is_cached(open_loader(data, AUTO, rank=rank, world_size=4))
    set_free(1.9)  # As under a lower limit of its own.
    assert not is_cached(open_loader(data, AUTO, rank=3, world_size=4))
    assert cache_count() == 1


@pytest.mark.parametrize("has_segments", [True, False])
def test_all_caches_together_keep_to_the_quarter(
    data, open_loader, set_free, monkeypatch, has_segments
):
    if not has_segments:
        monkeypatch.setattr(ram_cache, "new_segment", failing(errno.ENOSYS))
    index = open_index(data)
    orders = [index.select(images=np.roll(range(COUNT), shift)) for shift in range(3)]
    set_free(9)
    loaders = [open_loader(order, AUTO) for order in orders]
    assert list(map(is_cached, loaders)) == [True, True, False]
    loaders[0].close()
    assert is_cached(open_loader(orders[2], AUTO))


def test_ranks_that_cannot_share_divide_the_quarter(data, open_loader, set_free, monkeypatch):
    monkeypatch.setattr(ram_cache, "new_segment", failing(errno.ENOSYS))
    set_free(9)
    assert not is_cached(open_loader(data, AUTO, rank=0, world_size=4))
    monkeypatch.setenv("LOCAL_WORLD_SIZE", "2")
    assert is_cached(open_loader(data, AUTO, rank=0, world_size=4))


@pytest.mark.parametrize(
    ("target", "number", "is_kept"),
    [
        ("yolo_data.pixels.segments._descriptor_links", errno.ENOENT, True),
        ("yolo_data.pixels.segments._mapped", errno.ENOMEM, True),
        ("yolo_data.pixels.segments.fcntl.flock", errno.ENOLCK, True),
        ("psutil.virtual_memory", errno.ENOENT, False),
    ],
)
def test_a_system_that_lacks_something_gives_the_same_batches(
    data, open_loader, monkeypatch, target, number, is_kept
):
    index, expected = open_index(data), one_epoch(data, OFF)
    monkeypatch.setattr(target, failing(number))
    loader = open_loader(index, AUTO)
    assert is_cached(loader) == is_kept
    assert_same(joined(loader), expected)


def test_a_lock_that_is_never_freed_only_delays_the_start(data, open_loader, monkeypatch):
    monkeypatch.setattr(segments, "_LOCK_SECONDS", 0.01)
    holder = os.open("/proc", os.O_RDONLY)
    try:
        fcntl.flock(holder, fcntl.LOCK_EX)
        assert is_cached(open_loader(data, AUTO))
    finally:
        os.close(holder)


@pytest.mark.parametrize("is_maker", [True, False])
def test_a_limit_on_the_size_of_files_does_not_prevent_it(data, open_loader, is_maker):
    index, expected = open_index(data), one_epoch(data, OFF)
    if not is_maker:
        open_loader(index, AUTO)
    before = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (ALL_BYTES // 2, before[1]))
    try:
        loader = open_loader(index, AUTO, verbose=False)
        batches = joined(loader)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, before)
    assert is_cached(loader)
    assert_same(batches, expected)


@pytest.mark.parametrize("kind", [resource.RLIMIT_AS, resource.RLIMIT_DATA])
def test_a_limited_address_space_is_left_to_the_program(data, open_loader, kind):
    before = resource.getrlimit(kind)
    resource.setrlimit(kind, (2**46, before[1]))
    try:
        assert not is_cached(open_loader(data, AUTO))
    finally:
        resource.setrlimit(kind, before)


def test_a_host_that_never_overcommits_gets_no_cache(data, open_loader, tmp_path, monkeypatch):
    monkeypatch.setattr(budget, "_OVERCOMMIT", write(tmp_path / "mode", "2\n"))
    assert not is_cached(open_loader(data, AUTO))


def records_of(image):
    return from_records([{"image": image, "boxes": [[5, 5, 60, 60]], "classes": [0]}] * 4, ["a"])


def test_records_are_cached_only_if_their_pixels_cannot_change(data, open_loader):
    file, pixels = data / "images/0000.png", texture(SIDE, SIDE)
    assert is_cached(open_loader(records_of(file), AUTO))
    assert is_cached(open_loader(records_of(file.read_bytes()), AUTO))
    assert not is_cached(open_loader(records_of(pixels), AUTO))
    assert not is_cached(open_loader(records_of(lambda: pixels), AUTO))


def test_records_that_begin_alike_do_not_share_their_pixels(open_loader, tmp_path):
    pixels = texture(SIDE, SIDE)
    first = write(tmp_path / "a.bmp", pixels).read_bytes()
    pixels[:100] = 0  # A bitmap ends with its top rows.
    second = records_of(write(tmp_path / "a.bmp", pixels).read_bytes())
    list(open_loader(records_of(first), AUTO))
    assert_same(joined(open_loader(second, AUTO)), one_epoch(second, OFF))


def test_a_loader_that_is_made_after_a_file_has_changed_sees_the_change(tmp_path, open_loader):
    write_dataset(tmp_path, 4)
    list(open_loader(tmp_path, AUTO))
    write(tmp_path / "images/0000.png", texture(*open_index(tmp_path).image_wh[0], seed=9))
    assert_same(joined(open_loader(tmp_path, AUTO)), one_epoch(tmp_path, OFF))


def test_a_pickled_loader_joins_the_cache_and_does_not_carry_it(data, open_loader):
    loader = open_loader(data, AUTO)
    list(loader)
    pickled = pickle.dumps(loader)
    with pickle.loads(pickled) as copy:
        assert len(pickled) < ALL_BYTES / 10 and is_cached(copy) and cache_count() == 1
        assert_same(joined(copy), joined(loader))


RANK = """
import sys
from yolo_data import Loader, open_index
from yolo_data.pixels import ram_cache
ram_cache.PREFIX = sys.argv[2]
loader = Loader(open_index(sys.argv[1]), {"model.image_size": 200}, device="cpu")
print(len(list(loader)), flush=True)
sys.stdin.read()
"""


@pytest.mark.slow
def test_a_kill_leaves_nothing_behind(data, prefix, cache):
    open_index(data)
    before = sorted(cache.rglob("*"))
    with python("-c", RANK, data, prefix, stdin=subprocess.PIPE) as rank:
        try:
            assert rank.stdout.readline() == "1\n", rank.stderr.read()
            assert cache_count() == 1
        finally:
            rank.kill()
    assert cache_count() == 0 and sorted(cache.rglob("*")) == before


@pytest.mark.gpu
def test_a_gpu_that_decodes_goes_on_doing_so(tmp_path, open_loader):
    write_dataset(tmp_path, 4, suffix=".jpg")
    keys = {"model.image_size": 32}
    assert not is_cached(open_loader(tmp_path, keys, device="cuda"))
    assert is_cached(open_loader(tmp_path, {**keys, "dataset.gpu_decode": False}, device="cuda"))


@pytest.mark.parametrize("asked", [[], ["dataset.train.cache_data", "auto"]])
def test_the_bench_command_times_decoding_unless_it_is_asked(data, asked, caplog):
    with caplog.at_level(logging.INFO, "yolo_data"):
        main(["bench", str(data), "--epochs", "1", "--device", "cpu", *asked])
    assert ("cached in RAM" in caplog.text) == bool(asked)
