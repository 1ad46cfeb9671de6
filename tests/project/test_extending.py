"""A new key or field, added as docs/architecture.md says, reaches everything that needs it."""

import json
import shutil

import pytest

from tests.helpers import ROOT, config, finish, python, write, write_dataset
from yolo_data import Loader
from yolo_data.batch.spec import BatchSpec
from yolo_data.config import loader_settings

NEW_KEY = '    blur: float = key(0.0, "A probability.", FRACTION, IF_AUGMENTING_AND_CHANGED)\n'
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
NEW_FIELD = (
    '            "counts": Field((count,), torch.int64, lambda it: it.labels.kept.counts),\n'
)
USE_OF_FIELD = """
import pickle, sys
sys.path.append(sys.argv[2])  # The double of PopTorch.
from tests.helpers import config
from tests.serving import serving
from yolo_data import Dataset, Loader
from yolo_data.ipu import IpuLoader
from yolo_data.service import RemoteLoader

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


def output_with_one_more_line(folder, file, after, line, program, *arguments):
    """Run a program on a copy of the package, in which `file` has gained `line`."""
    for name in ("yolo_data", "configs"):
        shutil.copytree(ROOT / name, folder / name)
    source = folder / "yolo_data" / file
    source.write_text(source.read_text("utf-8").replace(after, after + line), "utf-8")
    status, output, errors = finish(python(write(folder / "main.py", program), *arguments))
    assert status == 0, errors
    return output


def test_one_line_gives_a_key_its_type_range_and_part_in_a_state(tmp_path):
    place = ("config/dataset_keys.py", "class TrainSettings:\n")
    output = output_with_one_more_line(tmp_path, *place, NEW_KEY, USE_OF_KEY)
    error, value, blurred, plain = json.loads(output)
    assert (error, value) == ("dataset.train.blur must be from 0 to 1, not 2.0.", 0.25)
    assert "blur" not in plain and blurred == {**plain, "blur": 0.25}


def test_one_line_takes_a_field_through_every_loader(tmp_path):
    pytest.importorskip("pyarrow.flight")
    place = ("batch/spec.py", "lambda it: it.leaders),\n")
    arguments = (write_dataset(tmp_path / "data", 8), ROOT / "tests/doubles")
    output = output_with_one_more_line(tmp_path, *place, NEW_FIELD, USE_OF_FIELD, *arguments)
    assert output.split() == ["7", "True"]


@pytest.mark.parametrize("mode", ["train", "test"])
@pytest.mark.parametrize("keys", [{}, {"model.uint_io": False, "model.input_channels": 1}])
def test_the_spec_describes_real_batches(tmp_path, mode, keys):
    cfg = config(32, {"model.image_width": 48, **keys})
    with Loader(write_dataset(tmp_path, 3), cfg, mode=mode, device="cpu") as loader:
        (batch,) = loader
    spec = BatchSpec.from_settings(loader_settings(cfg), mode == "train", 4, for_accelerator=False)
    assert tuple(spec.fields) == batch._fields
    assert [field[:2] for field in spec.fields.values()] == [(t.shape, t.dtype) for t in batch]
    assert spec.batch_bytes == sum(tensor.numpy().nbytes for tensor in batch)
