"""The Loader's contract: its batches, its arguments and its position."""

import gc
import json
import pickle
import random

import cv2
import numpy as np
import pytest
import torch

from tests.helpers import assert_same, config, joined, one_epoch, write_dataset
from yolo_data import Batch, DataError, DataWarning, Loader, open_index


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    return write_dataset(tmp_path_factory.mktemp("data"), 18)


@pytest.mark.parametrize(("mode", "first_class"), [("train", 1), ("test", 0)])
def test_every_batch_has_the_same_shapes_and_real_rows_come_first(data, device, mode, first_class):
    with Loader(data, config(24, {"dataset.mosaic": False}), mode=mode, device=device) as loader:
        batches = list(loader)
    assert len(batches) == len(loader) == 5
    for batch in batches:
        assert isinstance(batch, Batch) and batch.first_class == first_class
        assert [part.shape for part in batch] == [(4, 3, 24, 24), (4, 300, 5), (4, 2), (4,)]
        assert [part.dtype for part in batch] == [
            torch.uint8,
            torch.float32,
            torch.long,
            torch.long,
        ]
        assert all(part.is_contiguous() and part.device == loader.device for part in batch)
        mask = batch.mask()
        assert (mask[:, :-1] >= mask[:, 1:]).all() and not batch.labels[~mask].any()
        own_number = batch.indices[:, None].expand_as(mask)[mask]
        assert torch.equal(batch.classes()[mask], own_number)
        assert torch.equal(batch.labels[mask][:, 0], own_number.float() + first_class)
        assert (batch.classes()[~mask] == -1).all()


@pytest.mark.parametrize("mode", ["train", "test"])
def test_first_class_survives_copies(data, mode):
    batch = one_epoch(data, config(), mode=mode)
    copies = [pickle.loads(pickle.dumps(batch)), batch.to("cpu"), batch._replace(sizes=None)]
    assert [copy.first_class for copy in copies] == [int(mode == "train")] * 3
    assert_same(copies[0], batch)


def test_no_part_of_a_batch_is_overwritten_while_anything_refers_to_it(data):
    with Loader(data, config(), device="cpu") as loader:
        kept = [(batch.images[1:].numpy()[0], batch.images[1].clone()) for batch in loader]
        gc.collect()
        for _ in range(5):
            for batch in loader:
                batch.images.zero_(), batch.labels.zero_(), batch.sizes.zero_()
        loader.set_epoch(0)
        assert_same(joined(loader), one_epoch(data, config()))
    assert all(np.array_equal(view, copy) for view, copy in kept)


def test_the_host_program_keeps_its_random_state_and_thread_settings(data):
    def state():
        seeds = random.getstate(), np.random.get_state()[1].tolist(), torch.get_rng_state().tolist()
        return seeds, cv2.getNumThreads(), torch.get_num_threads()

    before = state()
    one_epoch(data, config())
    assert state() == before


def test_it_works_inside_inference_mode(data, device):
    with torch.inference_mode():
        batch = one_epoch(data, config(20), device)
    assert_same(batch, one_epoch(data, config(20), device))


def test_a_later_edit_to_the_config_changes_nothing(data):
    cfg = config()
    with Loader(data, cfg) as loader:
        cfg.model.image_size = 32
        assert next(iter(loader)).images.shape[-1] == 64


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"mode": "eval"}, "mode must be 'train', 'test' or 'val'"),
        ({"batch_size": 0}, "batch_size must be a whole number of at least 1"),
        ({"batch_size": 2.5}, "batch_size"),
        ({"num_workers": -1}, "num_workers"),
        ({"seed": None}, "seed"),
        ({"rank": 2, "world_size": 2}, "rank must be below world_size"),
        ({"device": "tpu"}, "device must be"),
        ({"device": "cuda:99"}, "Cannot use the device 'cuda:99'"),
        ({"cfg": 5}, "load_config"),
    ],
)
def test_a_bad_argument_is_named(data, arguments, message):
    with pytest.raises(DataError, match=message):
        Loader(data, **arguments)


def test_mosaic_without_data_aug_warns_and_gives_letterboxes(data):
    with pytest.warns(DataWarning, match="data_aug"):
        shuffled = one_epoch(data, config(data_aug=False))
    in_order = one_epoch(data, config(), mode="test")
    assert torch.equal(shuffled.images, in_order.images[shuffled.indices])


def test_the_epoch_advances_as_the_last_batch_is_handed_out(data):
    with Loader(data, config()) as loader:
        assert [loader.epoch for _, _ in zip(range(5), loader)] == [0, 0, 0, 0, 1]


def test_two_passes_at_once_do_not_disturb_each_other(data):
    with Loader(data, config()) as loader:
        for one, other in zip(loader, loader):
            assert_same(one, other)
        assert loader.epoch == 1


@pytest.mark.parametrize("taken", [0, 2, 5, 9])
def test_a_state_resumes_with_exactly_the_next_batch(data, taken):
    with Loader(data, config(), seed=4) as loader:
        unbroken = [*loader, *loader, *loader]
    with Loader(data, config(), seed=4) as loader:
        for _ in zip(range(taken), (batch for _ in range(2) for batch in loader)):
            pass
        state = json.loads(json.dumps(loader.state_dict()))
    with Loader(data, config(), seed=4, num_workers=3) as loader:
        loader.load_state_dict(state)
        loader.set_epoch(taken // 5)
        assert len(loader) == 5
        resumed = [*loader, *loader]
    assert_same(joined(resumed), joined(unbroken[taken : taken // 5 * 5 + 10]))


def test_a_state_from_another_run_is_refused_with_the_difference(data, tmp_path):
    state = Loader(data, config()).state_dict()
    others = {
        "seed was 0 and is 1": Loader(data, config(), seed=1),
        "scale was 0.5 and is 0.25": Loader(data, config(scale=0.25)),
        "dataset was '18 images": Loader(write_dataset(tmp_path, 18, seed=1), config()),
    }
    for difference, loader in others.items():
        with pytest.raises(DataError, match=difference):
            loader.load_state_dict(state)
    for broken in ({}, {**state, "version": 3}, {**state, "step": 5}, {**state, "epoch": "1"}):
        with pytest.raises(DataError, match="state"):
            Loader(data, config()).load_state_dict(broken)


def test_coco128(samples, capsys):
    index = open_index(samples / "coco128")
    assert (len(index), sum(len(index.boxes(i)) for i in range(128))) == (128, 929)
    batch = one_epoch(samples / "coco128/val2017.txt", None, mode="test")
    assert batch.images.shape == (128, 3, 640, 640) and batch.mask().sum() == 929
    summary = capsys.readouterr().err
    assert "background image (2 times)" in summary and "has no image (2 times)" in summary
    assert "80 classes" in summary and summary.count("\n") == 3


def test_diagnostics_name_the_path_and_count_each_stage(tmp_path):
    with Loader(write_dataset(tmp_path, 8), config(32), device="cpu") as loader:
        before = loader.diagnostics()
        list(loader)
        after = loader.diagnostics()
    assert (after.renderer, after.renderer_obstacle, after.gpu_decoded_share) == ("CPU", None, 0)
    assert before.stage_seconds == dict.fromkeys(["plan", "read", "decode", "render"], 0)
    assert all(after.stage_seconds.values())
