"""Options check their arguments, and refuse every change once a loader or a model has them."""

import os

import torch

from .enums import AutoStage, OutputMode


class PipelinedExecution:
    def __init__(self, stages=AutoStage.SameAsIpu):
        assert isinstance(stages, AutoStage)
        self.stages = stages


class ShardedExecution(PipelinedExecution):
    pass


class _Group:
    def __init__(self, **defaults):
        vars(self).update(defaults, is_frozen=False)

    def __setattr__(self, name, value):
        raise AttributeError(f"Options are changed through their setters, and {name} is not one.")

    def _set(self, kind, **values):
        if self.is_frozen:
            raise AttributeError("Can't modify frozen Options")
        for name, value in values.items():
            assert isinstance(value, kind), f"Unexpected type {type(value)} for option {name}"
        vars(self).update(values)
        return self

    def freeze(self):
        vars(self)["is_frozen"] = True
        for value in vars(self).values():
            if isinstance(value, _Group):
                value.freeze()


class _Training(_Group):
    def gradientAccumulation(self, gradient_accumulation):
        return self._set(int, gradient_accumulation=gradient_accumulation)

    def setAutomaticLossScaling(self, enabled):
        return self._set(bool, automatic_loss_scaling=enabled)


class _Precision(_Group):
    def setPartialsType(self, dtype):
        if dtype not in (torch.float16, torch.float32):
            raise ValueError("The partials' type must be torch.float16 or torch.float32")
        return self._set(torch.dtype, partials_type=dtype)

    def enableStochasticRounding(self, enabled):
        return self._set(bool, stochastic_rounding=enabled)


class _Distributed(_Group):
    def configureProcessId(self, process_id, num_processes):
        return self._set(int, processId=process_id, numProcesses=num_processes)

    def disable(self):
        return self.configureProcessId(0, 1)


class Options(_Group):
    def __init__(self):
        super().__init__(
            device_iterations=1,
            replication_factor=1,
            input_group_size=1,
            auto_round_num_ipus=False,
            cache_path=None,
            profile_dir=None,
            is_offline=False,
            use_model=False,
            available_memory_proportion={},
            output_mode=OutputMode.Default,
            execution_strategy=None,
            Training=_Training(gradient_accumulation=1, automatic_loss_scaling=False),
            Precision=_Precision(partials_type=torch.float32, stochastic_rounding=False),
            Distributed=_Distributed(
                processId=int(os.environ.get("OMPI_COMM_WORLD_RANK", 0)),
                numProcesses=int(os.environ.get("OMPI_COMM_WORLD_SIZE", 1)),
            ),
        )

    def deviceIterations(self, device_iterations):
        return self._set(int, device_iterations=device_iterations)

    def replicationFactor(self, replication_factor):
        return self._set(int, replication_factor=replication_factor)

    def inputReplicaGrouping(self, input_group_size, input_group_type):
        assert self.replication_factor % input_group_size == 0
        return self._set(int, input_group_size=input_group_size)

    def autoRoundNumIPUs(self, auto_round_num_ipus=True):
        return self._set(bool, auto_round_num_ipus=auto_round_num_ipus)

    def enableExecutableCaching(self, path):
        return self._set((str, type(None)), cache_path=path)

    def enableProfiling(self, profile_dir=None):
        return self._set(str, profile_dir=profile_dir or ".")

    def useOfflineIpuTarget(self, ipu_version=2):
        return self._set(bool, is_offline=True)

    def useIpuModel(self, use_model):
        return self._set(bool, use_model=use_model)

    def setAvailableMemoryProportion(self, available_memory_proportion):
        for name in available_memory_proportion:
            assert name.startswith("IPU") and name[3:].isdecimal(), f"Invalid key {name}"
        return self._set(dict, available_memory_proportion=available_memory_proportion)

    def outputMode(self, output_mode):
        return self._set(OutputMode, output_mode=output_mode)

    def setExecutionStrategy(self, strategy):
        return self._set(PipelinedExecution, execution_strategy=strategy)

    def randomSeed(self, random_seed):
        torch.manual_seed(random_seed)
        return self._set(int, random_seed=random_seed)


def micro_batches_in_a_call(options):
    replicas = options.replication_factor // options.input_group_size
    return options.device_iterations * replicas * options.Training.gradient_accumulation


def is_simulated():
    variables = ("POPTORCH_IPU_MODEL", "POPTORCH_SMALL_IPU_MODEL")
    return any(int(os.environ.get(name) or 0) for name in variables)
