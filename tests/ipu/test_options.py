import sys

import pytest
import torch

from tests.helpers import finish, python
from yolo_data import DataError, load_config
from yolo_data.ipu import combined_batch_size, is_available, options_from_config

TRAINING, INFERENCE = "training-yolov4p5.yaml", "inference-yolov4p5.yaml"


def test_graphcores_training_config_gives_its_options(poptorch):
    options = options_from_config(load_config(TRAINING))
    assert (options.device_iterations, options.replication_factor) == (4, 4)
    assert options.Training.gradient_accumulation == 16 and combined_batch_size(options, 1) == 256
    assert options.output_mode == poptorch.OutputMode.Sum
    assert options.Precision.partials_type == torch.float16
    assert options.Precision.stochastic_rounding and not options.Training.automatic_loss_scaling
    assert type(options.execution_strategy) is poptorch.PipelinedExecution
    assert options.execution_strategy.stages == poptorch.AutoStage.AutoIncrement
    assert options.auto_round_num_ipus and options.cache_path == "./exec_cache"
    assert combined_batch_size(options.inputReplicaGrouping(2, None), 3) == 384


def test_inference_sets_nothing_of_training(poptorch):
    assert combined_batch_size(options_from_config(load_config(INFERENCE)), 1) == 1
    for mode in ("test", "test_inference"):
        options = options_from_config(load_config(TRAINING), mode)
        assert combined_batch_size(options, 2) == 32
        assert options.output_mode == poptorch.OutputMode.Default
        assert options.execution_strategy is None and not options.Precision.stochastic_rounding


def test_precision_sharding_and_memory_follow_their_keys(poptorch):
    key = "ipuopts.available_memory_proportion"
    overrides = ["model.precision", "single", "model.sharded", True, key, [0.1, 0.2, 0.3, 0.4]]
    options = options_from_config(load_config(TRAINING, overrides))
    assert options.Precision.partials_type == torch.float32
    assert type(options.execution_strategy) is poptorch.ShardedExecution
    assert options.available_memory_proportion == {f"IPU{i}": (i + 1) / 10 for i in range(4)}
    options = options_from_config(load_config(INFERENCE, ["system.num_ipus", 2, key, 0.3]))
    assert options.available_memory_proportion == {"IPU0": 0.3, "IPU1": 0.3}


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        (["system.num_ipus", 2], "over 4 IPUs, but system.num_ipus is 2"),
        (["ipuopts.available_memory_proportion", [0.1, 0.2]], "4 pipeline stages, not 2"),
        (["model.mode", "eval"], "mode must be"),
    ],
)
def test_impossible_settings_are_named(poptorch, overrides, message):
    with pytest.raises(DataError, match=message):
        options_from_config(load_config(TRAINING, overrides))


def test_availability_needs_the_sdk_and_either_hardware_or_the_simulator(poptorch, monkeypatch):
    assert is_available(16) and not is_available(17)
    monkeypatch.setenv("POPTORCH_DOUBLE_IPUS", "0")
    for name in ("POPTORCH_IPU_MODEL", "POPTORCH_SMALL_IPU_MODEL"):
        monkeypatch.setenv(name, "1")
        assert is_available(4)
        monkeypatch.setenv(name, "0")
        assert not is_available()
    monkeypatch.setenv("POPTORCH_IPU_MODEL", "1")
    monkeypatch.setitem(sys.modules, "poptorch", None)
    assert not is_available()


def test_importing_the_package_does_not_import_poptorch():
    script = "import sys, yolo_data.ipu; print('poptorch' in sys.modules)"
    assert finish(python("-c", script))[:2] == (0, "False\n")
