"""A state and a caption file are used only with what they were made for."""

import pytest

from yolo_data import DataError, load_config
from yolo_data.multimodal import BatchLoader, open_pipeline, read_caption_dicts
from yolo_data.multimodal.pipelines import PIPELINES

arrow = pytest.importorskip("pyarrow")


def pipeline(name):
    return open_pipeline(load_config(None, ["multimodal.pipeline", name]))


@pytest.mark.parametrize("name", PIPELINES)
def test_each_dataset_has_the_same_fingerprint_when_it_is_opened_again(name):
    first, second = (BatchLoader(*pipeline(name), batch_size=2).state_dict() for _ in range(2))
    assert first == second and len(first["run"]["contents"]) == 16


def test_a_state_of_other_captions_is_refused_and_a_released_one_is_not():
    dataset, collate = pipeline(next(name for name in PIPELINES if "vlp" in name or "cap" in name))
    state = BatchLoader(dataset, collate, batch_size=2).state_dict()
    dataset.dicts = dataset.dicts[::-1]
    loader = BatchLoader(dataset, collate, batch_size=2)
    with pytest.raises(DataError, match="contents was"):
        loader.load_state_dict(state)
    del state["run"]["contents"], state["reader"]
    loader.load_state_dict({**state, "epoch": 2})
    assert loader.epoch == 2


def test_a_caption_file_of_a_later_release_is_refused():
    columns = {"image": [b""], "image_id": [1], "caption": [["a cat"]]}
    table = arrow.table(columns, metadata={"yolo_data.captions.version": "2"})
    with pytest.raises(DataError, match=r"format version '2'.*Upgrade"):
        read_caption_dicts(table, per_caption=True)
