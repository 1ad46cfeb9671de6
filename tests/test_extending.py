"""A new key or field, added as docs/architecture.md says, reaches everything that needs it."""

import json
import shutil
from collections import namedtuple

import numpy as np
import pytest
import torch

from tests.helpers import ROOT, config, finish, python, write_dataset
from tests.serving import serving
from yolo_data import Batch, Dataset, Loader
from yolo_data.batch import BatchSpec, Field
from yolo_data.config import loader_settings
from yolo_data.engine.builder import BatchBuilder
from yolo_data.service import RemoteLoader

NEW_KEY = '    blur: float = key(0.0, "The probability of blurring.", FRACTION, IF_CHANGED)\n'
USE_OF_KEY = """
import json
from yolo_data import DataError, load_config
from yolo_data.config import loader_settings
from yolo_data.plan import Recipe

def recipe(*overrides):
    return Recipe.from_settings(loader_settings(load_config(None, overrides)), True)

try:
    recipe("dataset.train.blur", 2)
except DataError as error:
    blurred = recipe("dataset.train.blur", "0.25")
    print(json.dumps([str(error), blurred.augmentation.blur, blurred.saved, recipe().saved]))
"""


def test_one_line_gives_a_key_its_type_range_and_part_in_a_state(tmp_path):
    for folder in ("yolo_data", "configs"):
        shutil.copytree(ROOT / folder, tmp_path / folder)
    file, heading = tmp_path / "yolo_data/config/dataset_keys.py", "class TrainSettings:\n"
    file.write_text(file.read_text("utf-8").replace(heading, heading + NEW_KEY), "utf-8")
    status, output, errors = finish(python("-c", USE_OF_KEY, cwd=tmp_path))
    assert status == 0, errors
    error, value, blurred, plain = json.loads(output)
    assert (error, value) == ("dataset.train.blur must be from 0 to 1, not 2.0.", 0.25)
    assert "blur" not in plain and blurred == {**plain, "blur": 0.25}


@pytest.fixture
def with_box_counts(monkeypatch):
    """Give batches a fifth field."""
    wider = namedtuple("Wider", [*Batch._fields, "counts"])
    fields, arrays = BatchSpec.fields.fget, BatchBuilder._arrays

    def more_fields(spec):
        return {**fields(spec), "counts": Field((spec.batch_size,), torch.int16)}

    def more_arrays(builder, samples, labels):
        return {**arrays(builder, samples, labels), "counts": labels.kept.counts.astype(np.int16)}

    monkeypatch.setattr(BatchSpec, "fields", property(more_fields))
    monkeypatch.setattr(BatchSpec, "batch", lambda spec, **tensors: wider(**tensors))
    monkeypatch.setattr(BatchBuilder, "_arrays", more_arrays)


def test_a_new_field_reaches_the_loader_the_dataset_and_a_client(tmp_path, with_box_counts):
    pytest.importorskip("pyarrow.flight")
    data, cfg = write_dataset(tmp_path, 8), config(32)
    with Loader(data, cfg, device="cpu") as loader:
        batches = list(loader)
    with serving(data, cfg) as address, RemoteLoader(address, device="cpu") as remote:
        batches += remote
    item = Dataset(data, cfg, "train")[0]
    for _, labels, _, _, counts in [*batches, item]:
        assert counts.dtype == torch.int16 and counts.any()
        assert counts.tolist() == (labels[..., 3] > 0).sum(-1).tolist()


@pytest.mark.parametrize("mode", ["train", "test"])
@pytest.mark.parametrize("keys", [{}, {"model.uint_io": False, "model.input_channels": 1}])
def test_the_spec_describes_real_batches(tmp_path, mode, keys):
    cfg = config(32, {"model.image_width": 48, **keys})
    with Loader(write_dataset(tmp_path, 3), cfg, mode=mode, device="cpu") as loader:
        (batch,) = loader
    spec = BatchSpec.from_settings(loader_settings(cfg), mode == "train", 4, for_accelerator=False)
    assert BatchSpec.of(batch) == spec and tuple(spec.fields) == batch._fields
    assert [field[:2] for field in spec.fields.values()] == [(t.shape, t.dtype) for t in batch]
    assert spec.batch_bytes == sum(tensor.numpy().nbytes for tensor in batch)
