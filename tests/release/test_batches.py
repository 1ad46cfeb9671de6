"""The same dataset, recipe and seed give the release's batches, from the start or from a state."""

import json

import pytest
import torch

from yolo_data import open_index

from . import GOLDEN, summaries
from .cases import CASES, METHODS, MODES, last_small_batch, map_style_dataset, seeded_items
from .datasets import NAMES, write_untidy_dataset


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


@pytest.mark.parametrize("mode", MODES)
def test_the_methods_of_a_batch_give_the_released_answers(mode, datasets):
    batch = last_small_batch(datasets["small"], mode)
    released = summaries.load(GOLDEN / f"batches/methods-{mode}.npz")
    for method in METHODS[mode]:
        torch.testing.assert_close(getattr(batch, method)(), torch.from_numpy(released[method]))
    assert batch.first_class == batch.to("cpu").first_class == {"train": 1, "test": 0}[mode]


def test_an_untidy_dataset_gives_the_released_index(tmp_path):
    untidy = write_untidy_dataset(tmp_path / "untidy")
    index = open_index(untidy)
    images = [(index.path(i), index.boxes(i).tolist()) for i in range(len(index))]
    released = json.loads((GOLDEN / "index.json").read_text())
    assert tuple(index.names) == NAMES
    assert images == [(str(untidy / path), boxes) for path, boxes in released.items()]
