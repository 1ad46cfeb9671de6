"""The same dataset, recipe and seed give the release's batches, from the start or from a state."""

import json

import pytest

from . import GOLDEN, summaries
from .cases import CASES, MODES, map_style_dataset, seeded_items


@pytest.mark.parametrize("name", CASES)
def test_a_loader_gives_the_released_batches(name, datasets):
    case = CASES[name]
    released = summaries.load(GOLDEN / f"batches/{name}.npz")
    summaries.assert_matches(case.batches(datasets[case.dataset]), released)


@pytest.mark.parametrize("name", CASES)
def test_a_released_state_resumes_with_the_next_batch(name, datasets):
    case, state = CASES[name], json.loads((GOLDEN / "states.json").read_text())[name]
    with case.loader(datasets[case.dataset]) as loader:
        loader.load_state_dict(state)
        rest = summaries.load(GOLDEN / f"batches/{name}.npz", state["step"] * loader.batch_size)
        summaries.assert_matches(list(loader), rest)
        assert loader.epoch == case.epoch + 1


@pytest.mark.parametrize("mode", MODES)
def test_a_seeded_dataset_gives_the_released_items(mode, datasets):
    items = seeded_items(map_style_dataset(datasets["small"], mode))
    summaries.assert_matches(items, summaries.load(GOLDEN / f"batches/dataset-{mode}.npz"))
