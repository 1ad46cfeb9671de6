"""A real torchrun job of two processes on gloo, which is killed in mid-epoch and resumed."""

import json
import shutil
import socket

import pytest
import torch

from tests.helpers import ROOT, config, write_dataset
from tests.order.torchrun_worker import KILLED_AT, OVERRIDES, digest
from tests.training import torchrun
from yolo_data import DataError, Loader

pytestmark = pytest.mark.slow

IMAGES, STEPS, SAVED_AT = 19, 5, 6
RANKS = (0, 1)
WORKER = ROOT / "tests/order/torchrun_worker.py"


@pytest.fixture(scope="module")
def job(tmp_path_factory):
    """Run to the end, run again until a kill, and resume. Return the folder of the records."""
    folder = tmp_path_factory.mktemp("job")
    data = write_dataset(folder / "data", IMAGES)
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("YOLO_DATA_CACHE", str(folder / "cache"))
        patch.setenv("GLOO_SOCKET_IFNAME", socket.if_indextoname(1))  # The loopback interface.
        status, _, errors = torchrun(WORKER, "first", data, folder)
        assert status != 0 and "SIGKILL" in errors, errors
        assert errors.count("DataWarning") == errors.count("DataWarning: Train and val"), errors
        shutil.copy(folder / "broken.pt", folder / "elastic.pt")
        status, _, errors = torchrun(WORKER, "elastic", data, folder, processes=3)
        assert status == 0, errors
        status, _, errors = torchrun(WORKER, "second", data, folder)
        assert status == 0, errors
    return folder


def seen(job, run, rank):
    return (job / f"{run}.{rank}").read_text().split()


@pytest.mark.parametrize("rank", RANKS)
def test_a_killed_job_resumes_with_the_batches_of_an_unbroken_one(job, rank):
    unbroken = seen(job, "unbroken", rank)
    killed = seen(job, "killed", rank)
    assert len(killed) in (KILLED_AT, KILLED_AT + 1) and killed == unbroken[: len(killed)]
    assert seen(job, "resumed", rank) == unbroken[SAVED_AT:]


def test_three_processes_with_another_batch_size_finish_the_epoch_of_two(job):
    def samples(run, ranks, rows=slice(None)):
        return [sample for rank in ranks for sample in seen(job, f"{run}.samples", rank)[rows]]

    epoch = samples("unbroken", RANKS, slice(2 * STEPS, 4 * STEPS))[:IMAGES]
    before = samples("killed", RANKS, slice(2 * STEPS, 2 * SAVED_AT))
    after = samples("elastic", range(3))
    assert len(after) == 2 * 3 * 3 and len(set(epoch)) == IMAGES
    assert sorted(before + after[: IMAGES - len(before)]) == sorted(epoch)


def test_every_rank_scores_the_images_of_all(job):
    assert {(job / f"scored.{rank}").read_text() for rank in range(3)} == {f"{IMAGES} 1.0000"}


def test_a_resumed_job_ends_with_the_weights_of_an_unbroken_one(job):
    unbroken, resumed = (torch.load(job / name) for name in ("unbroken.pt", "broken.pt"))
    assert resumed["loader"] == unbroken["loader"] and resumed["step"] == 3 * STEPS
    torch.testing.assert_close(resumed["model"], unbroken["model"], rtol=0, atol=0)


def test_ranks_find_their_own_share_and_take_equal_steps(job):
    cfg = config(keys={**OVERRIDES, "dataset.train.cache_data": False})
    for rank in RANKS:
        with Loader(job / "data", cfg, device="cpu", rank=rank, world_size=2) as loader:
            expected = [digest(*batch.to_torchvision()) for _ in range(3) for batch in loader]
        assert seen(job, "unbroken", rank) == expected and len(expected) == 3 * STEPS
    assert len({batch for rank in RANKS for batch in seen(job, "unbroken", rank)}) == 6 * STEPS


def test_ranks_validate_each_image_once_between_them_or_all_alone(job):
    first, second = (json.loads((job / f"validated.{rank}").read_text()) for rank in RANKS)

    def images(batches):
        return [index for batch in batches for index in batch if index >= 0]

    assert len(first["sharded"]) == len(second["sharded"]) == 3
    assert images(first["sharded"] + second["sharded"]) == list(range(IMAGES))
    assert images(first["alone"]) == images(second["alone"]) == list(range(IMAGES))


def test_the_later_of_two_ranks_whose_indexes_differ_is_stopped(job):
    (message,) = (file.read_text() for file in job.glob("refused.*"))
    assert "Ranks have read the dataset differently" in message
    assert "rank 0 has 10" in message and "rank 1 has 11" in message


@pytest.mark.parametrize("rank", RANKS)
def test_a_loader_that_was_made_before_the_group_takes_its_share(job, rank):
    with Loader(job / "data", config(), seed=5, rank=rank, world_size=2) as loader:
        expected = [batch.indices.tolist() for batch in loader]
    assert json.loads((job / f"early.{rank}").read_text()) == expected


def test_ranks_leave_caches_that_spare_any_rank_its_scan_and_decodes(job, monkeypatch):
    def files():
        paths = (job / "cache").rglob("*.v[0-9].*")
        return {path: (path.stat().st_ino, path.read_bytes()) for path in paths}

    def decode(*arguments):
        raise AssertionError("An image was decoded again.")

    before = files()
    monkeypatch.setenv("YOLO_DATA_CACHE", str(job / "cache"))
    monkeypatch.setattr("cv2.imdecode", decode)
    with Loader(job / "data", config(keys=OVERRIDES), device="cpu") as loader:
        assert len(list(loader)) == 10
    assert before and files() == before


@pytest.mark.parametrize("world_size", [3, 8])
def test_ranks_take_equal_steps_even_when_they_outnumber_the_images(tmp_path, world_size):
    data, shards = write_dataset(tmp_path, 5), range(world_size)
    for mode in ("train", "test"):
        passes = [
            list(Loader(data, config(32), mode=mode, rank=rank, world_size=world_size))
            for rank in shards
        ]
        assert [len(batches) for batches in passes] == [1] * world_size
        indices = torch.cat([batch.indices for (batch,) in passes]).tolist()
        assert set(indices) - {-1} == set(range(5))
        assert indices.count(-1) == (4 * world_size - 5 if mode == "test" else 0)


@pytest.mark.parametrize(
    ("environment", "message"),
    [
        ({"WORLD_SIZE": "2"}, "no rank is set"),
        ({"WORLD_SIZE": "2", "RANK": "2"}, "rank must be below world_size"),
        ({"WORLD_SIZE": "two", "RANK": "0"}, "world_size must be a whole number"),
    ],
)
def test_a_launcher_that_leaves_the_rank_in_doubt_is_refused(
    tmp_path, monkeypatch, environment, message
):
    for name, value in environment.items():
        monkeypatch.setenv(name, value)
    with pytest.raises(DataError, match=message):
        Loader(write_dataset(tmp_path, 2), config())
