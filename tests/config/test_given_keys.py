"""Which keys count as set, and what follows for those that do not."""

import copy
import pickle
import re

import pytest
from yacs.config import CfgNode

from tests.helpers import config, write, write_dataset
from yolo_data import DataError, Loader, load_config
from yolo_data.config import KEYS, config_of, loader_settings
from yolo_data.config.settings import AUTO_KEYS

FLIP = "dataset.train.fliplr"
LIMIT = "dataset.max_bbox_per_scale"


def nested(name, value):
    for part in reversed(name.split(".")):
        value = {part: value}
    return value


def test_a_dict_means_the_same_nested_or_dotted():
    for name, key in KEYS.items():
        if name != "dataset.train.data_aug":
            dotted = loader_settings({name: key.default})
            as_sections = loader_settings(nested(name, key.default))
            assert (as_sections, as_sections.given) == (dotted, dotted.given), name
    both = {"model": {"image_size": 64}, "dataset.train": {"mixup": 0.1}, "optimizer": {"lr": 1}}
    expected = {"model.image_size": 64, "dataset.train.mixup": 0.1}
    assert loader_settings(both) == loader_settings(expected)


@pytest.mark.parametrize(
    "set_key",
    [
        lambda cfg: setattr(cfg.dataset.train, "fliplr", 0.5),
        lambda cfg: cfg.dataset.train.update(fliplr=0.5),
        lambda cfg: cfg.merge_from_list([FLIP, "0.5"]),
        lambda cfg: cfg.dataset.merge_from_list(["train.fliplr", 0.5]),
        lambda cfg: cfg.merge_from_other_cfg(CfgNode(nested(FLIP, 0.5))),
    ],
)
def test_a_key_counts_as_set_even_to_the_value_that_it_had(set_key):
    cfg = load_config()
    assert (cfg.dataset.train.fliplr, cfg.dataset.max_bbox_per_scale) == (0.5, 300)
    assert loader_settings(cfg).automatic == AUTO_KEYS
    set_key(cfg)
    assert loader_settings(cfg).automatic == AUTO_KEYS - {FLIP}
    cfg.merge_from_list([FLIP, "auto"])
    assert loader_settings(cfg).automatic == AUTO_KEYS
    assert loader_settings(cfg) == loader_settings(None)


def test_copies_and_dumps_keep_the_keys_that_are_unset(tmp_path):
    cfg = load_config(None, [FLIP, 0.5])
    copies = [cfg.clone(), copy.copy(cfg), pickle.loads(pickle.dumps(cfg)), {**cfg}]
    copies += [write(tmp_path / "dump.yaml", cfg.dump()), config_of(loader_settings(cfg))]
    for each in copies:
        assert loader_settings(each).automatic == AUTO_KEYS - {FLIP}


def test_a_dict_with_sections_ignores_only_a_programs_own_keys():
    sections = {"dataset": {"mosaic": False}}
    assert loader_settings({**sections, "mode": "x", "base": "resnet"}) == loader_settings(sections)
    assert loader_settings({**load_config(), FLIP: 0.1}).dataset.train.fliplr == 0.1
    for stray in ({"train.fliplr": 0}, {"base": "mine.yaml"}, {"models": {"image_size": 64}}):
        with pytest.raises(DataError, match=next(iter(stray))):
            loader_settings({**sections, **stray})


def test_graphcores_configs_set_the_number_of_boxes():
    plain = CfgNode(dict(load_config("inference-yolov4p5")))
    for cfg in ("inference-yolov4p5", "training-yolov4p5", plain):
        assert "dataset.max_bbox_per_scale" not in loader_settings(cfg).automatic


def test_a_config_merges_with_the_users_own_nodes():
    outer = CfgNode()
    outer.data = load_config()
    outer.data.mine = CfgNode({"rate": 1})
    changes = {"model": {"image_size": 64}, "mine": {"rate": 2}}
    outer.merge_from_other_cfg(CfgNode({"data": changes}))
    outer.data.dataset.train.merge_from_other_cfg(CfgNode({"cache_data": True}))
    assert (outer.data.model.image_size, outer.data.mine.rate) == (64, 2)
    assert outer.data.dataset.train.cache_data is True


@pytest.mark.parametrize(
    ("text", "switch"),
    [
        ("dataset: {train: {fliplr: 0.5}}", "dataset.train.data_aug"),
        ("dataset: {mosaic: true}", "dataset.train.data_aug"),
        ("dataset: {train: {data_aug: true, hsv_v_gain: 0.2}}", "dataset.color"),
        ("dataset: {train: {data_aug: true, mosaic_probability: 0.5}}", "dataset.mosaic"),
    ],
)
def test_an_augmentation_without_its_switch_is_refused(tmp_path, text, switch):
    with pytest.raises(DataError, match=f"since {switch} is off.*`base: training-640`"):
        load_config(write(tmp_path / "a.yaml", text))
    load_config(write(tmp_path / "b.yaml", f"base: training-640\n{text}"))


def test_a_switch_that_was_set_to_off_is_obeyed(tmp_path):
    for text in (
        "dataset: {train: {data_aug: false, degrees: 5}}",
        "dataset: {train: {fliplr: 0}}",
    ):
        assert not load_config(write(tmp_path / "a.yaml", text)).dataset.train.data_aug


def test_an_assigned_augmentation_needs_its_switch_too():
    cfg = load_config("inference-yolov4p5")
    cfg.dataset.train.mixup = 0.5
    with pytest.raises(DataError, match=r"sets dataset\.train\.mixup"):
        loader_settings(cfg)


def test_close_mosaic_needs_the_length_of_the_run(tmp_path):
    data, cfg = write_dataset(tmp_path, 4), config(close_mosaic=10)
    with pytest.raises(DataError, match=r"Set training\.epochs"):
        Loader(data, cfg)
    cfg.training.epochs = 300
    Loader(data, cfg).close()


def test_a_refused_state_names_the_settings_that_resume_it(tmp_path):
    data = write_dataset(tmp_path, 4)
    with Loader(data, config(degrees=5)) as before, Loader(data, config(mixup=0.5)) as after:
        steps = r"set dataset\.train\.degrees to 5\.0 and dataset\.train\.mixup to 0\.0\."
        with pytest.raises(DataError, match=steps):
            after.load_state_dict(before.state_dict())


@pytest.mark.parametrize(
    ("saved_keys", "keys"),
    [
        # What a nested dict gave in release 0.3.0: no augmentation, and another size and limit.
        ({"dataset.train.data_aug": False, "model.image_size": 96, LIMIT: 90}, {}),
        ({"dataset.train.degrees": 5}, {"dataset.train.data_aug": False}),
        ({"model.image_width": 96, "model.image_height": 32}, {}),
    ],
)
@pytest.mark.filterwarnings("ignore:Without dataset.train.data_aug")
def test_the_named_settings_give_the_saved_run(tmp_path, saved_keys, keys):
    data = write_dataset(tmp_path, 4)
    with Loader(data, config(keys=saved_keys)) as loader:
        state = loader.state_dict()
    with Loader(data, config(keys=keys)) as loader, pytest.raises(DataError) as caught:
        loader.load_state_dict(state)
    steps = re.search(r"saved run, set (.*)\. To go on", str(caught.value))[1]
    named = dict(step.split(" to ") for step in steps.split(" and "))
    with Loader(data, config(keys={**keys, **named})) as loader:
        assert loader.state_dict() == state
    assert ("dataset.train.scale" in named) == ("dataset.train.degrees" in saved_keys)
