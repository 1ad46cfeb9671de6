"""`wrap` round loaders that are not ours, with nested batches and with faults."""

import multiprocessing
import os
import signal
import sys
import time
import warnings
from dataclasses import dataclass
from functools import partial
from itertools import chain
from pathlib import Path

import numpy as np
import pytest
import torch

from tests.helpers import config, write_dataset
from yolo_data import DataError, Loader
from yolo_data.ipu import is_available, wrap

both_ways = pytest.mark.parametrize("asynchronous", [True, False], ids=["async", "sync"])


@dataclass
class Text:
    ids: torch.Tensor
    labels: torch.Tensor


class FussyError(Exception):
    def __init__(self, code, reason):  # So pickle cannot rebuild it.
        super().__init__(f"{code}, {reason}")


def nested(epoch, step, rows):
    generator = torch.Generator().manual_seed(10 * epoch + step)
    ids = torch.randint(99, (rows, 7), generator=generator)
    batch = {
        "pixels": (torch.rand(rows, 5, 6, 3, generator=generator).permute(0, 3, 1, 2), None),
        "text": Text(ids, labels=ids),
        "scale": torch.tensor(step / 2),
        # At step 2 it is several times what an envelope holds.
        "meta": [{"caption": "né" * (100_000 if step == 2 else step)}, np.arange(step)],
    }
    return dict(reversed(batch.items())) if step % 2 else batch


class Nested:
    def __init__(self, batch_size, rank, world_size, receipt=None):
        self.rows, self.epoch, self.receipt = batch_size, 0, receipt

    def __len__(self):
        return 4

    def set_epoch(self, epoch):
        self.epoch = epoch

    def __iter__(self):
        return (nested(self.epoch, step, self.rows) for step in range(4))

    def close(self):
        if self.receipt:
            Path(f"{self.receipt}-{os.environ['SHIFT']}-{os.getpid()}").touch()


class Faulty(Nested):
    """Each epoch from 1 on goes wrong in its own way."""

    def __iter__(self):
        good = {"x": torch.ones(self.rows, 3)}
        if self.epoch == 1:
            raise KeyError("before the first batch")
        yield good
        if self.epoch == 2:
            warnings.warn("about to fail", FutureWarning, stacklevel=1)
            raise FussyError(7, "too fussy")
        if self.epoch == 3:
            sys.exit(0)
        second = {4: {"x": good["x"][:1]}, 5: {"x": good["x"].half()}, 6: {"y": good["x"]}}
        yield second.get(self.epoch, good)
        yield from [good] * {7: 1, 8: 3}.get(self.epoch, 2)


def assert_is_nested(batch, epoch, step):
    expected = nested(epoch, step, 6)
    assert [*batch] == [*expected] and type(batch["pixels"]) is tuple
    assert torch.equal(batch["pixels"][0], expected["pixels"][0]) and batch["pixels"][1] is None
    assert torch.equal(batch["text"].ids, expected["text"].ids)
    assert torch.equal(batch["text"].labels, expected["text"].ids)
    assert batch["scale"] == step / 2 and batch["meta"][0] == expected["meta"][0]
    np.testing.assert_array_equal(batch["meta"][1], np.arange(step))


@both_ways
def test_nested_batches_arrive_whole_and_resume(poptorch, asynchronous, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path), monkeypatch.setenv("SHIFT", "late")
    options = poptorch.Options().deviceIterations(3)
    make = partial(Nested, receipt="closed")
    with wrap(make, options, micro_batch_size=2, asynchronous=asynchronous) as loader:
        assert (loader.batch_size, len(loader)) == (6, 4) and loader.options is options
        states = []
        for epoch in range(2):
            for step, batch in enumerate(loader):
                assert_is_nested(batch, epoch, step)
                states.append(loader.state_dict())
        assert [state["step"] for state in states] == [1, 2, 3, 0] * 2
        loader.load_state_dict(states[5])
        for step, batch in enumerate(loader, 2):
            assert_is_nested(batch, 1, step)
        assert step == 3 and loader.epoch == 2
    assert len([*tmp_path.glob("closed-late-*")]) == 1 + asynchronous


@both_ways
def test_faults_are_raised_in_the_caller_and_the_loader_goes_on(poptorch, asynchronous):
    faults = {
        1: (KeyError, "before the first batch"),
        2: (RuntimeError if asynchronous else FussyError, "7, too fussy"),
        3: (SystemExit, "0"),
        4: (DataError, r"batch\['x'\] was \[2, 3\] torch.float32 and is now \[1, 3\]"),
        5: (DataError, "and is now .* torch.float16"),
        6: (DataError, "and is now absent"),
        7: (DataError, "length is 4, but it gave 3 batches"),
        8: (DataError, "length is 4, but it gave more batches"),
    }
    loader = wrap(Faulty, poptorch.Options(), micro_batch_size=2, asynchronous=asynchronous)
    with loader, pytest.warns(FutureWarning, match="about to fail"):
        for epoch, (kind, message) in faults.items():
            loader.set_epoch(epoch)
            with pytest.raises(kind, match=message) as caught:
                list(chain(loader, loader))
            assert not asynchronous or "In PopTorch's process" in str(caught.value.__cause__)
        loader.set_epoch(0)
        assert len([*loader]) == 4
    assert not multiprocessing.active_children()


def listed(batches, **share):
    return batches


def test_loaders_that_cannot_feed_an_ipu_are_refused(poptorch):
    options = poptorch.Options().deviceIterations(2)
    for make, message in [
        ([1], "must be a function"),
        (lambda **share: [1], "cannot be pickled"),
        (partial(listed, []), "no batches of 2 samples"),
        (partial(listed, iter([1])), "must have a length"),
    ]:
        with pytest.raises(DataError, match=message):
            wrap(make, options)
    for tensor, message in [
        (torch.ones(1, 2), "no tensor of 2 rows"),
        (torch.ones(2, device="meta"), r"batch\[0\] is on meta"),
    ]:
        with pytest.raises(DataError, match=message):
            next(iter(wrap(partial(listed, [[tensor]]), options, asynchronous=False)))


class Interrupting(Nested):
    def __init__(self, parent, **share):
        super().__init__(**share)
        self.parent = parent

    def __iter__(self):
        os.kill(self.parent, signal.SIGUSR1)
        time.sleep(60)
        return super().__iter__()


def test_ctrl_c_before_the_first_batch_leaves_no_child_for_python_to_wait_for(poptorch):
    before = signal.signal(signal.SIGUSR1, signal.default_int_handler)
    try:
        with wrap(partial(Interrupting, os.getpid()), poptorch.Options()) as loader:
            with pytest.raises(KeyboardInterrupt):
                next(iter(loader))
            assert not multiprocessing.active_children()
    finally:
        signal.signal(signal.SIGUSR1, before)


@pytest.mark.parametrize("borrowed", [[], ["pixels"]])
def test_only_the_parts_that_are_named_stay_in_the_ring(poptorch, borrowed):
    with wrap(Nested, poptorch.Options(), micro_batch_size=2, borrowed=borrowed) as loader:
        batches = list(loader)
    assert all(batch["pixels"][0].is_shared() == bool(borrowed) for batch in batches)
    for step, batch in enumerate(batches):
        assert torch.equal(batch["text"].ids, nested(0, step, 2)["text"].ids)


@both_ways
def test_a_borrowed_key_that_a_batch_lacks_is_named(poptorch, asynchronous):
    options = {"micro_batch_size": 2, "asynchronous": asynchronous}
    with pytest.raises(DataError, match="borrowed must be a list"):
        wrap(Nested, poptorch.Options(), borrowed="pixels", **options)
    loader = wrap(Nested, poptorch.Options(), borrowed=["image"], **options)
    with loader, pytest.raises(DataError, match=r"borrowed names 'image', .* \['pixels', 'text'"):
        list(loader)


def shuffled_numbers(batch_size, rank, world_size):
    sampler = torch.utils.data.DistributedSampler(range(8), world_size, rank)
    return torch.utils.data.DataLoader(range(8), batch_size, sampler=sampler)


def test_the_sampler_of_a_data_loader_is_told_the_epoch(poptorch):
    with wrap(shuffled_numbers, poptorch.Options(), asynchronous=False) as loader:
        first, second = (torch.cat(list(loader)).tolist() for _ in range(2))
    assert first != second and sorted(first) == sorted(second)


def with_labels_for_two_scales(batch):
    return batch._replace(labels=(batch.labels, batch.labels / 2))


def test_a_transform_may_change_the_parts_of_a_batch(poptorch, tmp_path):
    options = {"device": "cpu", "transform": with_labels_for_two_scales}
    make_loader = partial(Loader, write_dataset(tmp_path, 2), config(32), **options)
    with wrap(make_loader, poptorch.Options(), micro_batch_size=2, borrowed=["images"]) as loader:
        (batch,) = loader
        assert batch.images.is_shared() and torch.equal(batch.labels[0] / 2, batch.labels[1])


class Stuck(Nested):
    def __iter__(self):
        yield nested(0, 0, self.rows)
        time.sleep(60)


def test_a_stuck_child_is_ended_before_poptorch_gives_up_on_it(poptorch):
    with wrap(Stuck, poptorch.Options()) as loader:
        next(iter(loader))
        accessor = loader._ring._loader._accessor
    assert not accessor.has_given_up and not multiprocessing.active_children()
    assert accessor.miss_sleep_time_in_ms >= 1


def test_a_child_that_is_killed_between_epochs_is_replaced(poptorch):
    with wrap(Nested, poptorch.Options()) as loader:
        list(loader)
        (child,) = multiprocessing.active_children()
        child.kill()
        child.join()
        for step, batch in enumerate(loader):
            assert torch.equal(batch["text"].ids, nested(1, step, 1)["text"].ids)
        assert loader.epoch == 2


def test_a_loader_of_unknown_order_takes_another_batch_size_only_between_epochs(poptorch):
    make = partial(wrap, Nested, poptorch.Options(), asynchronous=False)
    state, loader = {**make().state_dict(), "epoch": 3}, make(micro_batch_size=2)
    loader.load_state_dict(state)
    assert loader.epoch == 3
    with pytest.raises(DataError, match="batch_size was 1 and is 2"):
        loader.load_state_dict({**state, "step": 1})


def test_ipus_are_asked_for_in_powers_of_two(poptorch, monkeypatch):
    monkeypatch.setenv("POPTORCH_DOUBLE_IPUS", "4")
    assert [is_available(count) for count in (1, 3, 4, 6)] == [True, True, True, False]
