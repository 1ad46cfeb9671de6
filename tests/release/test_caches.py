"""What the release left in a cache folder still serves."""

import json
import shutil
import socket

import pytest

from yolo_data import DataError, load_config, open_index

from . import GOLDEN, cache_files, summaries
from .cases import CASES, DISK_CACHE_CASES
from .datasets import NAMES, SMALL, write_dataset, write_untidy_dataset


@pytest.fixture
def untidy(cache, tmp_path):
    """A dataset that has the release's label cache."""
    data = write_untidy_dataset(tmp_path / "untidy")
    cache_files.install_label_cache(GOLDEN / "label-cache.npy", cache, data)
    return data


@pytest.mark.parametrize("trusted", [False, True])
def test_a_released_label_cache_gives_the_right_index(trusted, untidy):
    # It may be read or rebuilt, as long as the user has nothing to do.
    index = open_index(untidy, "train", load_config(None, ["dataset.trust_cache", trusted]))
    assert tuple(index.names) == NAMES
    images = [(index.path(i), index.boxes(i).tolist()) for i in range(len(index))]
    released = json.loads((GOLDEN / "index.json").read_text())
    assert images == [(str(untidy / path), boxes) for path, boxes in released.items()]


@pytest.mark.parametrize("trusted", [False, True])
def test_a_released_label_cache_loses_no_note(trusted, untidy):
    cfg = load_config(None, ["dataset.trust_cache", trusted, "dataset.strict", True])
    with pytest.raises(DataError, match=r"a\.txt:2"):
        open_index(untidy, "train", cfg)


@pytest.mark.parametrize("name", DISK_CACHE_CASES)
def test_a_released_disk_cache_gives_the_right_batches(name, cache, tmp_path):
    # It may be read or rebuilt, as long as the user has nothing to do.
    case, data = CASES[name], write_dataset(tmp_path / "small", SMALL)
    cache_files.install_disk_cache(GOLDEN / f"{name}.pixels", cache, data, case.config())
    batches = case.batches(data, {"dataset.test.cache_data": "disk"})
    summaries.assert_matches(batches, summaries.load(GOLDEN / f"batches/{name}.npz"))


def test_an_unpacked_archive_is_not_unpacked_again(cache, tmp_path, datasets):
    archive = tmp_path / "small.zip"
    archive.write_text("This cannot be unpacked.")
    assert_opens_without_its_source(archive, cache, datasets["small"])


def test_a_downloaded_archive_is_not_fetched_again(cache, datasets, monkeypatch):
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    with socket.socket() as port:
        port.bind(("127.0.0.1", 0))  # It does not listen, so a download would fail.
        url = f"http://127.0.0.1:{port.getsockname()[1]}/small.zip"
        assert_opens_without_its_source(url, cache, datasets["small"])


def assert_opens_without_its_source(archive, cache, data):
    folder = cache_files.unpacked_path(cache, archive)
    for member in json.loads((GOLDEN / "unpacked-archive.json").read_text()):
        (folder / member).parent.mkdir(parents=True, exist_ok=True)
        shutil.copyfile(data.parent / member, folder / member)
    released = summaries.load(GOLDEN / "batches/test.npz")
    summaries.assert_matches(CASES["test"].batches(archive), released)
