"""What a user pickled with the release still loads."""

import pickle

import pytest
import torch

from yolo_data import Batch

from . import GOLDEN, summaries
from .cases import MODES


@pytest.mark.parametrize("mode", MODES)
def test_a_pickled_batch_is_whole(mode):
    batch = pickle.loads((GOLDEN / f"batch-{mode}.pickle").read_bytes())
    assert isinstance(batch, Batch)
    summaries.assert_matches([batch], summaries.load(GOLDEN / f"batches/pickled-{mode}.npz"))
    assert batch.first_class == batch.to("cpu").first_class == {"train": 1, "test": 0}[mode]


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize("method", ["mask", "classes", "corners", "to_original"])
def test_a_pickled_batch_gives_the_released_answers(mode, method):
    batch = pickle.loads((GOLDEN / f"batch-{mode}.pickle").read_bytes())
    released = summaries.load(GOLDEN / f"batches/methods-{mode}.npz")[method]
    torch.testing.assert_close(getattr(batch, method)(), torch.from_numpy(released))
