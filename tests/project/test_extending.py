"""A new key or field, added as docs/architecture.md says, reaches everything that needs it."""

import pytest

from tests.helpers import ROOT, config, finish, python, write, write_dataset
from yolo_data import DataError, Loader, load_config
from yolo_data.batch.spec import BatchSpec
from yolo_data.config import loader_settings
from yolo_data.config.keys import IF_AUGMENTING_AND_CHANGED
from yolo_data.config.settings import KEYS
from yolo_data.plan import Recipe
from yolo_data.support.arguments import FRACTION

# The keys that are declared as the page's example is. A new one joins them by itself.
PROBABILITIES = [
    name
    for name, key in KEYS.items()
    if name.startswith("dataset.train.")
    and (key.default, key.allowed, key.saved) == (0.0, FRACTION, IF_AUGMENTING_AND_CHANGED)
]
USE_OF_FIELD = """
import pickle, sys
import torch
sys.path.append(sys.argv[2])  # The double of PopTorch.
from tests.helpers import config
from tests.service.serving import serving
from yolo_data import Dataset, Loader
from yolo_data.batch.spec import BatchSpec, Field
from yolo_data.engine.builder import FIELD_VALUES
from yolo_data.ipu import IpuLoader
from yolo_data.service import RemoteLoader

usual_fields = BatchSpec.fields.fget
BatchSpec.fields = property(
    lambda spec: {**usual_fields(spec), "counts": Field((spec.batch_size,), torch.int64)}
)
FIELD_VALUES["counts"] = lambda planned: planned.labels.kept.counts

if __name__ == "__main__":
    data, cfg = sys.argv[1], config(32)
    with Loader(data, cfg, device="cpu") as local, IpuLoader(data, cfg) as ring:
        batches = [*local, *ring]
    with serving(data, cfg) as address, RemoteLoader(address, device="cpu") as remote:
        batches += remote
    batches.append(pickle.loads(pickle.dumps(batches[0].to("cpu"))))
    for batch in batches:
        assert batch.first_class == 1 and batch.counts.tolist() == batch.mask().sum(1).tolist()
    _, labels, _, _, count = Dataset(data, cfg, "train")[0]
    assert count == (labels[:, 3] > 0).sum()
    print(len(batches), sum(int(batch.counts.sum()) for batch in batches) > 0)
"""


def recipe(*overrides):
    return Recipe.from_settings(loader_settings(load_config(None, overrides)), True)


@pytest.mark.parametrize("name", PROBABILITIES)
def test_its_declaration_gives_a_key_its_type_range_and_part_in_a_state(name):
    with pytest.raises(DataError, match=rf"^{name} must be from 0 to 1, not 2\.0\.$"):
        recipe(name, 2)
    short_name, plain, changed = name.rpartition(".")[2], recipe(), recipe(name, "0.25")
    assert getattr(changed.augmentation, short_name) == 0.25
    # A step may bring the keys that tune it, as cutout brings cutout_scales.
    saved = {key: value for key, value in changed.saved.items() if f"{short_name}_" not in key}
    assert short_name not in plain.saved and saved == {**plain.saved, short_name: 0.25}


@pytest.mark.slow
def test_a_shape_and_its_values_take_a_field_through_every_loader(tmp_path):
    pytest.importorskip("pyarrow.flight")
    program, data = write(tmp_path / "main.py", USE_OF_FIELD), write_dataset(tmp_path / "data", 8)
    status, output, errors = finish(python(program, data, ROOT / "tests/doubles"))
    assert status == 0, errors
    assert output.split() == ["7", "True"]


@pytest.mark.parametrize("mode", ["train", "test"])
@pytest.mark.parametrize("keys", [{}, {"model.uint_io": False, "model.input_channels": 1}])
def test_the_spec_describes_real_batches(tmp_path, mode, keys):
    cfg = config(32, {"model.image_width": 48, **keys})
    with Loader(write_dataset(tmp_path, 3), cfg, mode=mode, device="cpu") as loader:
        (batch,) = loader
    spec = BatchSpec.from_settings(loader_settings(cfg), mode == "train", 4, for_accelerator=False)
    assert tuple(spec.fields) == batch._fields
    assert list(spec.fields.values()) == [(t.shape, t.dtype) for t in batch]
    assert spec.batch_bytes == sum(tensor.numpy().nbytes for tensor in batch)
