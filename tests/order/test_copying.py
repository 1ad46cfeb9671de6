"""A copied or unpickled loader is an independent one at the same position."""

import copy
import logging
import pickle
import warnings

import numpy as np
import pytest
import torch

from tests.helpers import config, loader_threads, write, write_dataset
from tests.service.serving import assert_same_batches, serving
from yolo_data import DataError, DataWarning, Loader
from yolo_data.service import RemoteLoader
from yolo_data.service.access import TOKEN_VARIABLE, Endpoint, Token

SECRET = "a-secret-for-this-test"


def unpickled(loader):
    return pickle.loads(pickle.dumps(loader))


each_way = pytest.mark.parametrize("copied", [copy.copy, copy.deepcopy, unpickled])


def mirrored(batch):
    return batch._replace(images=batch.images.flip(-1))


class Noted(Loader):
    def __init__(self, data, notes):
        super().__init__(data, config(32), device="cpu")
        self.notes, self.itself = notes, self


@each_way
@pytest.mark.parametrize("taken", [0, 2, 3, 4])
def test_a_copy_goes_on_as_a_loaded_state_would(data, copied, taken, monkeypatch):
    weights = np.arange(18.0)
    arguments = {"device": "cpu", "seed": 3, "batch_size": 3, "transform": mirrored}
    monkeypatch.setenv("RANK", "1")
    monkeypatch.setenv("WORLD_SIZE", "2")
    with Loader(data, config(32), image_weights=weights, **arguments) as resumed:
        original = Loader(data, config(32), image_weights=weights, **arguments)
        batches = (batch for _ in range(3) for batch in original)
        for _ in range(taken):
            next(batches)
        weights[:] = 1
        monkeypatch.setenv("RANK", "0")
        resumed.load_state_dict(original.state_dict())
        with copied(original) as twin:
            assert twin.state_dict() == original.state_dict()
            original.close()
            assert_same_batches([*twin, *twin], [*resumed, *resumed])
    assert not loader_threads()
    with pytest.raises(DataError, match="closed"):
        list(twin)


@each_way
@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_closing_a_copy_leaves_the_original_alone(data, device, copied):
    weights = torch.ones(18, requires_grad=True) * 2
    with Loader(data, config(16, cache_data="ram"), device=device, image_weights=weights) as loader:
        with copied(loader) as twin:
            expected = list(twin)
        assert loader.epoch == 0 and not loader_threads()
        assert_same_batches(loader, expected)


@each_way
def test_a_copy_repeats_no_scan_summary_or_warning(tmp_path, copied, caplog):
    keys = {"dataset.cache_budget_gb": 1e-9, "dataset.max_bbox_per_scale": 1}
    with pytest.warns(DataWarning) as caught:
        loader = Loader(write_dataset(tmp_path, 8), config(64, keys, cache_data="ram"))
        list(loader)
    assert len(caught) == 2
    (tmp_path / "labels/0000.txt").unlink()
    caplog.clear()
    with loader, caplog.at_level(logging.INFO), warnings.catch_warnings():
        warnings.simplefilter("error", DataWarning)
        with copied(loader) as twin:
            assert twin.boxes_cut == loader.boxes_cut
            assert_same_batches(twin, list(loader))
    assert not caplog.records and (twin.index is loader.index) == (copied is not unpickled)


@each_way
def test_a_copy_keeps_a_subclass_and_its_attributes(data, copied):
    with Noted(data, ["night"]) as loader, copied(loader) as twin:
        assert type(twin) is Noted and twin.notes == ["night"]
        assert (twin.notes is loader.notes) == (copied is copy.copy)
        assert twin.itself is (loader if copied is copy.copy else twin)


@each_way
def test_a_copy_of_a_remote_loader_goes_on_by_itself(data, copied, tmp_path, monkeypatch):
    pytest.importorskip("pyarrow.flight")
    monkeypatch.chdir(write(tmp_path / "token", SECRET).parent)
    arguments = {"device": "cpu", "seed": 3, "rank": 1, "world_size": 2, "transform": mirrored}
    with serving(data, config(32), endpoint=Endpoint(port=0, token=Token(SECRET))) as address:
        with RemoteLoader(address, token_file="token", **arguments) as original:
            list(original)
            next(iter(original))
            monkeypatch.chdir(data)
            twin = copied(original)
            assert SECRET.encode() not in pickle.dumps(original)
        with twin, Loader(data, config(32), **arguments) as resumed:
            resumed.load_state_dict(original.state_dict())
            assert_same_batches([*twin, *twin], [*resumed, *resumed])
        with pytest.raises(DataError, match="closed"):
            list(twin)


def test_only_a_pickle_needs_the_token_again_and_it_refuses_other_batches(data, monkeypatch):
    pytest.importorskip("pyarrow.flight")
    monkeypatch.setenv(TOKEN_VARIABLE, SECRET)
    with serving(data, config(32), endpoint=Endpoint(port=0, token=Token(SECRET))) as address:
        with RemoteLoader(address, device="cpu") as loader, monkeypatch.context() as patch:
            pickled = pickle.dumps(loader)
            patch.delenv(TOKEN_VARIABLE)
            copy.deepcopy(loader).close()
        with monkeypatch.context() as patch, pytest.raises(DataError, match="needs a token"):
            patch.delenv(TOKEN_VARIABLE)
            pickle.loads(pickled)
    restarted = Endpoint(port=int(address.rpartition(":")[2]), token=Token(SECRET))
    with serving(data, config(48), endpoint=restarted):  # noqa: SIM117
        with pytest.raises(DataError, match=r"no longer serve.*image_size is 32 and 48"):
            pickle.loads(pickled)
    assert SECRET.encode() not in pickled
