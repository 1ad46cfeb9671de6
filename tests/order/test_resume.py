"""Saving a position and going on from it: by hand, through torchdata, and in Lightning."""

import io
import itertools
import json

import numpy as np
import pytest
import torch

from tests.helpers import assert_same, config, joined
from yolo_data import DataError, DataWarning, Loader
from yolo_data.pixels.decoder import HostDecoder

STEPS = 5
FIRST_RELEASE_STATE = """{"version": 1, "epoch": 1, "step": 2, "run": {
    "dataset": "18 images, db93fd7782237abe", "mode": "train", "seed": 4, "batch_size": 4,
    "world_size": 1, "mosaic_jitter": 0.5, "degrees": 0.0, "translate": 0.1, "scale": 0.5,
    "shear": 0.0, "perspective": 0.0, "flipud": 0.0, "fliplr": 0.5, "hsv_h_gain": 0.015,
    "hsv_s_gain": 0.7, "hsv_v_gain": 0.4, "min_box_side": 2.0, "max_box_aspect": 100.0,
    "min_box_visible": 0.1, "image_size": 64, "max_bbox": 300, "mosaic": true, "color": true}}"""


@pytest.fixture
def new(data):
    """Return a function that makes a loader of five steps."""
    loaders = []

    def make(cfg=None, **arguments):
        loaders.append(Loader(data, cfg or config(), **{"seed": 4, "device": "cpu", **arguments}))
        return loaders[-1]

    yield make
    for loader in loaders:
        loader.close()


@pytest.fixture
def unbroken(new):
    return take(new(), 3 * STEPS)


def take(loader, count):
    return list(itertools.islice((batch for _ in itertools.count() for batch in loader), count))


def position(loader):
    state = loader.state_dict()
    return state["epoch"], state["step"]


def assert_same_batches(batches, expected):
    assert len(batches) == len(expected)
    assert_same(joined(batches), joined(expected))


def test_a_state_is_small_and_survives_json_and_a_safe_torch_load(new):
    loader, file = new(seed=np.int64(4), batch_size=np.int32(4)), io.BytesIO()
    loader.set_epoch(np.int64(7))
    state = loader.state_dict()
    torch.save(state, file)
    assert torch.load(io.BytesIO(file.getvalue()), weights_only=True) == state
    assert json.loads(json.dumps(state)) == state and len(json.dumps(state)) < 1500


def test_a_state_of_the_first_release_still_loads(new, unbroken):
    loader = new()
    loader.load_state_dict(json.loads(FIRST_RELEASE_STATE))
    assert_same_batches(list(loader), unbroken[7:10])


def test_a_state_counts_batches_handed_out_and_is_a_snapshot(new):
    loader = new(num_workers=4)
    states = [loader.state_dict() for _ in loader]
    positions = [(state["epoch"], state["step"]) for state in states]
    assert positions == [(0, 1), (0, 2), (0, 3), (0, 4), (1, 0)]
    states[0]["run"]["seed"] = 5
    assert loader.state_dict() == states[-1]


def test_a_state_after_break_holds_the_position_until_a_new_pass_is_asked_for(new):
    loader = new()
    for step, _ in enumerate(loader):
        if step == 2:
            break
    assert position(loader) == (0, 3)
    batches = iter(loader)
    assert position(loader) == (1, 0)
    next(batches)
    assert position(loader) == (1, 1)


def test_a_batch_whose_transform_fails_is_not_counted(new):
    outcomes = iter([1, 1, 0])
    loader = new(transform=lambda batch: 1 / next(outcomes))
    with pytest.raises(ZeroDivisionError):
        list(loader)
    assert position(loader) == (0, 2)


def test_resuming_decodes_nothing_for_the_batches_that_it_skips(new, monkeypatch):
    decoded, decode = [], HostDecoder.decode

    def counted(self, image_id, data, out):
        decoded.append(image_id)
        decode(self, image_id, data, out)

    monkeypatch.setattr(HostDecoder, "decode", counted)
    loader = new(config(keys={"dataset.mosaic": False}), batch_size=2, num_workers=1)
    loader.load_state_dict({**loader.state_dict(), "epoch": 10**6, "step": 7})
    indices = joined(loader).indices.tolist()
    assert len(indices) == 4 and sorted(decoded[:4]) == sorted(indices)


def test_set_epoch_keeps_a_loaded_position_only_for_the_loaded_epoch(new, unbroken):
    loader = new()
    loader.load_state_dict({**loader.state_dict(), "epoch": 1, "step": 3})
    loader.set_epoch(1)
    next(iter(loader))  # A peek.
    loader.set_epoch(1)
    assert position(loader) == (1, 3) and len(loader) == STEPS
    assert_same_batches(list(loader), unbroken[8:10])
    loader.load_state_dict({**loader.state_dict(), "epoch": 1, "step": 3})
    loader.set_epoch(2)
    assert_same_batches(list(loader), unbroken[10:])


def test_a_run_may_be_broken_again_and_again(new, unbroken):
    batches, state = [], new().state_dict()
    for count in (2, 0, 2, 3, 3, 5):
        loader = new()
        loader.load_state_dict(state)
        batches += take(loader, count)
        state = loader.state_dict()
    assert_same_batches(batches, unbroken)


def test_a_running_loader_rolls_back_to_an_earlier_state(new, unbroken):
    loader = new()
    states = [loader.state_dict() for _ in loader]  # Its threads are now at work on epoch 1.
    loader.load_state_dict(states[1])
    assert_same_batches(take(loader, 5), unbroken[2:7])


def test_a_state_that_is_loaded_during_a_pass_is_kept_for_the_next(new, unbroken):
    loader = new()
    for step, _ in enumerate(loader):
        if step == 0:
            state = loader.state_dict()
        elif step == 2:
            loader.load_state_dict(state)
    assert loader.state_dict() == state
    assert_same_batches(take(loader, 3), unbroken[1:4])


@pytest.mark.parametrize("mode", ["train", "test"])
def test_one_rank_saves_for_all_with_any_threads_and_cache(new, mode):
    first = new(mode=mode, rank=0, world_size=2, num_workers=1)
    take(first, 2)
    cached = config(keys={f"dataset.{mode}.cache_data": "ram"})
    second = new(cached, mode=mode, rank=1, world_size=2, num_workers=3)
    second.load_state_dict(first.state_dict())
    assert_same_batches(take(second, 3), take(new(mode=mode, rank=1, world_size=2), 5)[2:])


def test_a_refusal_names_every_difference_and_leaves_the_position(new):
    state = {**new().state_dict(), "step": 1}
    loader = new(config(32, keys={"dataset.mosaic": False}), rank=0, world_size=2)
    with pytest.raises(DataError) as refusal:
        loader.load_state_dict(state)
    for difference in ("was 64 and is 32", "was True and is False"):
        assert difference in str(refusal.value)
    assert position(loader) == (0, 0)
    with pytest.raises(DataError, match="mode was 'train' and is 'test'"):
        new(mode="test").load_state_dict(state)


@pytest.mark.parametrize("taken", [0, 3, STEPS, 7])
def test_torchdata_resumes_it_as_a_stateful_iterable(new, unbroken, taken):
    nodes = pytest.importorskip("torchdata.nodes")
    stateful = pytest.importorskip("torchdata.stateful_dataloader.stateful")
    assert isinstance(new(), stateful.Stateful)
    before, after = (nodes.Loader(nodes.IterableWrapper(new())) for _ in range(2))
    take(before, taken)
    after.load_state_dict(before.state_dict())
    assert_same_batches(take(after, 3 * STEPS - taken), unbroken[taken:])


@pytest.fixture
def fit(new, tmp_path):
    """Return a function that trains three epochs in Lightning, and gives the batches seen."""
    lightning = pytest.importorskip("lightning.pytorch")

    class Module(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.weight, self.seen = torch.nn.Parameter(torch.ones(())), []

        def train_dataloader(self):
            return new(batch_size=self.batch_size)

        def on_train_start(self):
            if self.is_elastic:  # As in docs/guides/training-loops.md.
                step = self.trainer.train_dataloader.state_dict()["step"]
                done = self.trainer.fit_loop.epoch_loop.batch_progress.current
                done.completed += step - done.processed
                done.ready = done.started = done.processed = step

        def val_dataloader(self):
            return new(mode="test")

        def training_step(self, batch, number):
            assert batch.first_class == 1
            self.seen.append(batch)
            return self.weight * batch.corners().mean()

        def validation_step(self, batch, number):
            assert batch.first_class == 0 and batch.indices[0] == 4 * number
            self.log("boxes", batch.mask().float().sum())

        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters(), 0.1)

    def run(resume_from=None, save=None, batch_size=4, is_elastic=False, **options):
        saver = lightning.callbacks.ModelCheckpoint(tmp_path, "{step}", save_top_k=-1, **save or {})
        module = Module()
        module.batch_size, module.is_elastic = batch_size, is_elastic
        lightning.Trainer(
            accelerator="cpu",
            max_epochs=3,
            callbacks=[saver] if save else [],
            enable_checkpointing=bool(save),
            enable_model_summary=False,
            enable_progress_bar=False,
            logger=False,
            **options,
        ).fit(module, ckpt_path=resume_from and tmp_path / f"step={resume_from}.ckpt")
        return module.seen

    return run


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore::FutureWarning")
@pytest.mark.parametrize("limit", [STEPS, 3])
@pytest.mark.parametrize("validation", [0, 2])
@pytest.mark.parametrize("save", ["every_n_train_steps", "every_n_epochs"])
def test_lightning_advances_the_epoch_and_resumes(fit, unbroken, limit, validation, save):
    options = {"limit_train_batches": limit, "limit_val_batches": validation}
    expected = [batch for step, batch in enumerate(unbroken) if step % STEPS < limit]
    assert_same_batches(fit(save={save: 1}, **options), expected)
    mid_epoch = [2, limit + 1] if save == "every_n_train_steps" else []
    for step in [limit, 2 * limit, *mid_epoch]:
        assert_same_batches(fit(resume_from=step, **options), expected[step:])


@pytest.mark.filterwarnings("ignore::FutureWarning")
def test_lightning_finishes_an_epoch_with_a_larger_batch_or_is_warned(fit):
    options = {"limit_val_batches": 0}
    unbroken = joined(fit(save={"every_n_train_steps": 1}, batch_size=1, **options))
    resumed = joined(fit(resume_from=6, batch_size=2, is_elastic=True, **options))
    assert torch.equal(resumed.images, unbroken.images[6:])
    with pytest.warns(DataWarning, match="ended 3 batches early"):
        fit(resume_from=6, batch_size=2, **options)
