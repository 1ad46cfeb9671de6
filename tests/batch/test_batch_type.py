"""A batch is a named tuple that other libraries can rebuild, and that a type checker can see."""

import copy
import pickle

import pytest
import torch
from torch.utils import _pytree
from torch.utils.data import default_collate
from torch.utils.data._utils.pin_memory import pin_memory

from tests.helpers import ROOT, finish, python, write
from yolo_data import Batch
from yolo_data.batch.batch import make_batch
from yolo_data.batch.fields import BatchInfo
from yolo_data.layout.levels import ImageForm

INFO = BatchInfo(True, ImageForm("stretch", (0.5,), (0.25,)), is_warped=True)
USER_PROGRAM = """
from torch import Tensor
from typing_extensions import assert_type

from yolo_data import Batch


def step(batch: Batch) -> None:
    images, labels, sizes, indices = batch
    images, labels, sizes, indices, masks = batch
    assert_type(masks, Tensor)
    assert_type(batch.images, Tensor)
    assert_type(batch.to("cpu").masks, Tensor)
    assert_type(batch.replace(images=images).keypoints, Tensor)
    assert_type(batch.oriented, Tensor)
    assert_type(batch.mean, "tuple[float, ...]")
    assert_type(batch.instance_masks(), Tensor)
    assert_type(batch.masks_to_original([masks]), "list[Tensor]")
    assert_type(batch.keypoints_to_original(), Tensor)
    assert_type(batch.oriented_corners(batch.oriented_to_original()), Tensor)
    batch.keypionts
"""


def batch_with(*more_fields):
    names = (*Batch._fields, *more_fields)
    return make_batch({name: torch.full((2, 3), float(n)) for n, name in enumerate(names)}, INFO)


def through_pytree(batch):
    return _pytree.tree_map(lambda leaf: leaf, batch)


def through_pin_memory(batch):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(torch.Tensor, "pin_memory", lambda tensor, *_: tensor)  # It needs a GPU.
        return pin_memory(batch)


def through_lightning(batch):
    moving = pytest.importorskip("lightning_utilities.core.apply_func")
    return moving.apply_to_collection(batch, torch.Tensor, torch.clone)


REBUILDS = {
    "pickle": lambda batch: pickle.loads(pickle.dumps(batch)),
    "deepcopy": copy.deepcopy,
    "keywords": lambda batch: type(batch)(**batch._asdict()),
    "collate": lambda batch: default_collate([type(batch)(*sample) for sample in zip(*batch)]),
    "pytree": through_pytree,
    "pin_memory": through_pin_memory,
    "lightning": through_lightning,
    "accelerate": lambda batch: pytest.importorskip("accelerate.utils").send_to_device(
        batch, "cpu"
    ),
}


@pytest.mark.parametrize("more_fields", [(), ("masks",)])
@pytest.mark.parametrize("library", REBUILDS)
def test_a_rebuilt_batch_keeps_all_that_it_knows(library, more_fields):
    batch = batch_with(*more_fields)
    rebuilt = REBUILDS[library](batch)
    assert isinstance(rebuilt, Batch) and rebuilt.info == INFO
    assert rebuilt._fields == batch._fields and len(rebuilt) == 4 + len(more_fields)
    assert all(map(torch.equal, rebuilt, batch))


def test_the_field_of_another_task_names_the_key_that_gives_it():
    batch = batch_with("keypoints")
    assert batch.keypoints is batch[4] and not hasattr(batch, "masks")
    with pytest.raises(AttributeError, match=r"no masks\. Set dataset\.task to segment"):
        batch.instance_masks()


@pytest.mark.slow
def test_a_type_checker_sees_every_field_and_method(tmp_path):
    pytest.importorskip("mypy")
    program = write(tmp_path / "program.py", USER_PROGRAM)
    options = ["--config-file", ROOT / "pyproject.toml", "--cache-dir", ROOT / ".mypy_cache"]
    command = ["-m", "mypy", *options, "--follow-imports=silent", "--no-error-summary", program]
    _, output, errors = finish(python(*command, cwd=ROOT))
    assert len(output.splitlines()) == 1 and 'no attribute "keypionts"' in output, output + errors
