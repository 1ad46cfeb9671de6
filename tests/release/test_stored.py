"""The exports, shards and states that release 0.3.0 wrote open whole."""

import json

import numpy as np
import pytest

from yolo_data import DataError

from . import summaries
from .stored import EXPORTS, RUNS, STORED, read_back, summary_of, write_sources

STATES = json.loads((STORED / "states.json").read_text())
# The setting of the changelog that gives each altered run its samples again.
RESTORING = {
    "crowded": ("dataset.max_bbox_per_scale", 300),
    "left-and-right": ("dataset.train.fliplr", 0.5),
    "turned-outlines": ("dataset.tight_boxes", False),
    "tiled-outlines": ("dataset.tight_boxes", False),
    "twelve-bits": ("dataset.value_range", "type"),
    "one-channel": ("model.input_channels", 3),
    "val-fraction": ("dataset.val_groups", "files"),  # Its stripes are near copies of each other.
    "empty-tiles": ("dataset.empty_tiles_by_path", True),
}

# Some runs cut boxes or flatten images on purpose.
pytestmark = pytest.mark.filterwarnings("ignore::yolo_data.DataWarning")


@pytest.fixture(scope="module")
def sources(tmp_path_factory):
    return write_sources(tmp_path_factory.mktemp("sources"))


def assert_as_released(batches, name):
    released = summaries.load(STORED / f"batches/{name}.npz")
    target = released.pop("target", None)
    summaries.assert_matches([batch[:4] for batch in batches], released)
    if target is not None:
        np.testing.assert_allclose(summary_of(batches)["target"], target, atol=1e-4)


@pytest.mark.parametrize("mode", ["train", "test"])
@pytest.mark.parametrize("name", EXPORTS)
def test_an_export_gives_all_its_images_and_labels(name, mode):
    names, batches = read_back(name, mode)
    assert names == json.loads((STORED / "names.json").read_text())[name]
    assert_as_released(batches, f"{name}-{mode}")


@pytest.mark.parametrize("name", [name for name in RUNS if name not in RESTORING])
def test_a_state_resumes_with_the_next_batch(name, sources):
    with RUNS[name].loader(sources) as loader:
        loader.load_state_dict(STATES[name])
        assert_as_released(list(loader), name)


def test_a_state_of_version_2_resumes_with_the_next_batch(sources):
    with RUNS["mosaic"].loader(sources, batch_size=1) as loader:
        loader.load_state_dict(STATES["version-2"])
        assert_as_released(list(loader), "version-2")


@pytest.mark.parametrize("name", RESTORING)
def test_an_altered_run_is_refused_with_the_setting_that_resumes_it(name, sources):
    key, value = RESTORING[name]
    with RUNS[name].loader(sources) as loader, pytest.raises(DataError) as caught:
        loader.load_state_dict(STATES[name])
    assert f"set {key} to {str(value).lower()}." in str(caught.value)
    with RUNS[name].loader(sources, {key: value}) as loader:
        loader.load_state_dict(STATES[name])
        assert_as_released(list(loader), name)
