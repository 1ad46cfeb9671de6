"""The loaders of a host share one `ram` cache, within the memory that the host really has."""

import errno
import os
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from types import SimpleNamespace

import numpy as np
import pytest

from tests.helpers import assert_same, config, joined, one_epoch, python, write, write_dataset
from tests.pixels.ram_caches import cache_count
from yolo_data import DataWarning, Index, open_index
from yolo_data.devices.backends import HostBackend
from yolo_data.imaging.decoding import UndecodableError
from yolo_data.layout.letterbox import OutputSize
from yolo_data.pixels import budget, ram_cache
from yolo_data.pixels.decoder import DecodedForm, HostDecoder
from yolo_data.pixels.pool import ImagePool
from yolo_data.pixels.segments import new_segment

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="only Linux shares the cache")
RAM = config(32, cache_data="ram")
IMAGE_BYTES = 200 * 200 * 3  # Of `squares`.


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    return write_dataset(tmp_path_factory.mktemp("data"), 12, sides=(20, 60))


@pytest.fixture(scope="module")
def squares(tmp_path_factory):
    return write_dataset(tmp_path_factory.mktemp("squares"), 10, sides=(200, 201))


@pytest.fixture
def set_free(monkeypatch):
    """Return a function that gives the host free memory for so many images of `squares`."""
    return lambda images: monkeypatch.setattr(
        ram_cache, "free_host_memory", lambda: images * IMAGE_BYTES
    )


def opened(index, size=200, channels=3, asked=0):
    decoder = HostDecoder(index, DecodedForm(OutputSize(size, size), channels))
    return ram_cache.open_ram_cache(decoder, asked)[0]


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_an_image_that_one_loader_decodes_serves_all(data, device, open_loader, decoded):
    expected = one_epoch(data, config(32), device, seed=1)
    first, second = open_loader(data, RAM), open_loader(data, RAM, device=device, seed=1)
    list(first)
    first.close()
    decoded.clear()
    assert_same(joined(second), expected)
    third = open_loader(data, RAM, device=device, seed=1)  # It joins after the maker has gone.
    second.close()
    assert_same(joined(third), expected)
    assert not decoded and cache_count() == 1
    third.close()
    assert cache_count() == 0


@pytest.mark.gpu
def test_loaders_on_a_gpu_fill_the_cache_too(data, open_loader, decoded):
    list(open_loader(data, RAM, device="cuda"))
    decoded.clear()
    cached = joined(open_loader(data, RAM))
    assert not decoded
    assert_same(cached, one_epoch(data, config(32)))


RANK = """
import sys
from tests.helpers import config
from yolo_data import Loader
from yolo_data.pixels import ram_cache
ram_cache.PREFIX = sys.argv[2]
loader = Loader(sys.argv[1], config(32, cache_data="ram"), device="cpu")
print(len(list(loader)), flush=True)
sys.stdin.read()
"""


def test_the_cache_outlives_a_killed_maker_and_then_leaves_nothing(
    data, prefix, open_loader, decoded
):
    expected = one_epoch(data, config(32))
    decoded.clear()
    with python("-c", RANK, data, prefix, stdin=subprocess.PIPE) as rank:
        try:
            assert rank.stdout.readline() == "3\n", rank.stderr.read()
            survivor = open_loader(data, RAM)
        finally:
            rank.kill()
    latecomer = open_loader(data, RAM)
    for loader in (survivor, latecomer):
        assert_same(joined(loader), expected)
        loader.close()
    assert not decoded and cache_count() == 0


def test_loaders_that_start_at_once_make_one_cache(squares):
    index, start = open_index(squares), threading.Barrier(6)

    def open_with_the_others(_):
        start.wait()
        return opened(index)

    with ThreadPoolExecutor(6) as threads:
        caches = list(threads.map(open_with_the_others, range(6)))
    assert len(caches) == 6 and cache_count() == 1


def test_sharing_skips_a_cache_that_is_half_made(squares):
    index = open_index(squares)
    decoder = HostDecoder(index, DecodedForm(OutputSize(200, 200), 3))
    with new_segment(ram_cache.segment_name(decoder, 0, "", is_shared=True), 4096):
        first, second = opened(index), opened(index)
    first.is_filled[3] = True
    assert second.count == 10 and second.is_filled[3]


def test_only_loaders_with_the_same_pixels_and_budget_share(squares):
    index = open_index(squares)
    caches = [
        opened(index),
        opened(index, size=100),
        opened(index, channels=1),
        opened(index, asked=1e7),
        opened(index.select(images=list(range(10))[::-1])),
        opened(replace(index, orientations=index.orientations + 2)),
        opened(replace(index, versions=index.versions + 1)),
    ]
    assert cache_count() == len(caches)
    caches.append(opened(index.select(classes=index.names[:2]), size=400))
    assert cache_count() == len(caches) - 1


def test_images_without_an_identity_are_not_shared(squares, set_free, monkeypatch):
    monkeypatch.setattr(Index, "has_versions", False)
    monkeypatch.setenv("LOCAL_WORLD_SIZE", "2")
    set_free(26)
    first, second = (opened(open_index(squares)) for _ in range(2))
    first.is_filled[:] = True
    assert (first.count, second.count) == (5, 4) and not second.is_filled.any()


def test_without_segments_each_loader_has_its_own_cache(data, open_loader, decoded, monkeypatch):
    def refuse(name, size):
        raise OSError(errno.ENOSYS, os.strerror(errno.ENOSYS))

    monkeypatch.setattr(ram_cache, "new_segment", refuse)
    first, second = open_loader(data, RAM), open_loader(data, RAM)
    assert_same(joined([*first, *first]), joined([*second, *second]))
    assert sorted(decoded) == sorted(2 * list(range(12)))


def test_a_failed_decode_neither_spoils_nor_hides_what_another_loader_filled(squares):
    index, backend, ids = open_index(squares), HostBackend(), np.array([[3]])
    caches = [opened(index) for _ in range(2)]
    sizes = np.full(10, IMAGE_BYTES)
    failing, other = (ImagePool(sizes, 0, each, backend, backend.allocate) for each in caches)
    (lease, empty), (_, also_empty) = (pool.lease(ids, ids > 0) for pool in (failing, other))
    with pytest.raises(UndecodableError), failing.writing(3, 3) as spoilt:
        with other.writing(3, 3) as out:
            out[:] = 7
        spoilt[:] = 99
        raise UndecodableError
    failing.settle(empty, {3: "it is cut short"})
    assert failing.failures(lease) == {3: "it is cut short"}
    other.settle(also_empty, {})
    lease, empty = failing.lease(ids, ids > 0)
    image = np.empty(IMAGE_BYTES, np.uint8)
    assert not empty and not failing.failures(lease)
    assert caches[0].load(3, image) and (image == 7).all()


def test_closing_leaves_the_memory_to_a_thread_that_still_works(squares):
    closed, backend = opened(open_index(squares)), HostBackend()
    pool = ImagePool(np.full(10, IMAGE_BYTES), 0, closed, backend, backend.allocate)
    with pool.writing(9, 9) as out:
        closed.close()
        out[:] = 1
    assert cache_count() == 1
    del pool
    assert cache_count() == 0


def test_eight_ranks_take_one_budget_between_them(squares, set_free, monkeypatch):
    monkeypatch.setenv("LOCAL_WORLD_SIZE", "8")
    set_free(16)
    caches = [opened(open_index(squares)) for _ in range(8)]
    assert [each.count for each in caches] == [6] * 8 and cache_count() == 1


def test_memory_that_another_cache_has_yet_to_fill_is_not_free(squares, set_free, prefix):
    index = open_index(squares)
    set_free(61)
    with new_segment(f"{prefix}other", 50 * IMAGE_BYTES) as other:
        assert opened(index).count == 4
        other.write(bytes(50 * IMAGE_BYTES))  # The host's own figure counts it from now on.
        assert opened(index).count == 10


def test_a_budget_beyond_the_free_memory_is_cut_and_every_rank_says_why(
    squares, open_loader, set_free
):
    set_free(7.5 / 0.9)
    cfg = config(200, {"dataset.cache_budget_gb": 100}, cache_data="ram")
    for _ in range(2):
        with pytest.warns(DataWarning, match=r"holds 7 of 10 .* 0\.0009 GB.* cut to the memory"):
            loader = open_loader(squares, cfg)
    assert_same(joined(loader), one_epoch(squares, config(200)))


def test_a_loader_with_less_memory_joins_only_what_it_can_fill(squares, set_free):
    index = open_index(squares)
    maker = opened(index)
    maker.is_filled[[0, 1, 9]] = True
    set_free(3)
    joiner = opened(index)
    assert joiner.count == 5 and joiner.is_filled.tolist() == [True, True, False, False, False]


V1, V2 = "cgroup cgroup rw,memory", "cgroup2 cgroup2 rw"
CGROUPS = {
    "a parent's limit in version 2": (
        ("0::/job/step/task", "/", V2),
        {
            "job/memory.max": "1300",
            "job/memory.stat": "anon 200\nfile 900\nshmem 100",
            "job/step/memory.max": "1200",
            "job/step/task/memory.max": "max",
        },
    ),
    "a soft limit in version 2": (("0::/job", "/", V2), {"job/memory.high": "1000"}),
    "a container's own namespace": (("0::/", "/", V2), {"memory.max": "1000"}),
    "a parent's limit in version 1": (
        ("5:cpu:/other\n4:memory:/job/step\n0::/", "/", V1),
        {
            "other/memory.limit_in_bytes": "1",
            "job/memory.limit_in_bytes": "1300",
            "job/memory.stat": "rss 0\nshmem 0\ntotal_rss 200\ntotal_shmem 100",
            "job/step/memory.limit_in_bytes": "9223372036854771712",
        },
    ),
    "a cgroup inside a container in version 1": (
        ("4:memory:/docker/abc/inner", "/docker/abc", V1),
        {"memory.limit_in_bytes": "5000", "inner/memory.limit_in_bytes": "1000"},
    ),
    "a limit above a container in version 1": (
        ("4:memory:/pod/abc", "/pod/abc", V1),
        {"memory.stat": "hierarchical_memory_limit 1100\ntotal_rss 100"},
    ),
}


@pytest.mark.parametrize("case", CGROUPS)
def test_the_free_memory_is_the_least_under_any_cgroup_limit(tmp_path, monkeypatch, case):
    (cgroup, root, kind), files = CGROUPS[case]
    write(tmp_path / "self/cgroup", f"{cgroup}\n")
    write(tmp_path / "self/mountinfo", f"9 1 0:3 {root} {tmp_path}/top rw shared:4 - {kind}\n")
    for name, text in files.items():
        write(tmp_path / "top" / name, f"{text}\n")
    monkeypatch.setattr(budget, "_PROCESS", tmp_path / "self")
    monkeypatch.setenv("LOCAL_WORLD_SIZE", "4")
    assert budget.free_host_memory() == 1000
    assert budget.memory_budget(HostBackend.device) == 100  # A server's, which it does not share.
    monkeypatch.setattr("psutil.virtual_memory", lambda: SimpleNamespace(available=700))
    assert budget.free_host_memory() == 700
