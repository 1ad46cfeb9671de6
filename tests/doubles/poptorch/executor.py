"""Models whose inputs are fixed by the first call, and which see one micro-batch at a time."""

import copy
import time

import torch
from torch.utils._pytree import tree_flatten, tree_map, tree_unflatten

from .enums import Error, OutputMode
from .options import Options, is_simulated, micro_batches_in_a_call

_NARROWED = {torch.int64: torch.int32, torch.float64: torch.float32}
_TAKEN = (torch.uint8, torch.int8, torch.int16, torch.int32, torch.bool, torch.half, torch.float)
_losses = []


def identity_loss(x, reduction):
    loss = {"sum": torch.sum, "mean": torch.mean, "none": torch.clone}[reduction](x)
    _losses.append(loss)
    return loss


def BeginBlock(layer_to_call, user_id=None, ipu_id=None):
    return layer_to_call


def inferenceModel(model, options=None):
    return PoplarExecutor(model, options or Options(), None)


def trainingModel(model, options=None, optimizer=None):
    optimizer = optimizer or torch.optim.SGD(model.parameters(), lr=0.01)
    return PoplarExecutor(model, options or Options(), optimizer)


class PoplarExecutor:
    def __init__(self, model, options, optimizer):
        assert isinstance(options, Options)
        if optimizer is None:
            assert options.Training.gradient_accumulation == 1, (
                "Gradient accumulation should be left to its default value (1) for inference"
            )
        options.freeze()
        self.model, self.options, self._optimizer = model, options, optimizer
        self._compiled_for = None
        self._seconds = []

    def compile(self, *args, **kwargs):
        if self.options.is_offline and (self.options.use_model or is_simulated()):
            raise Error("The IPU Model takes no offline target")
        leaves, structure = tree_flatten((args, kwargs))
        count = micro_batches_in_a_call(self.options)
        for tensor in filter(torch.is_tensor, leaves):
            if _NARROWED.get(tensor.dtype, tensor.dtype) not in _TAKEN:
                raise Error(f"Unsupported input type {tensor.dtype}")
            assert tensor.ndim and len(tensor) % count == 0, (
                f"Invalid batch dimension: {[*tensor.shape]} does not divide by {count}"
            )
        forms = [(leaf.shape, leaf.dtype) if torch.is_tensor(leaf) else leaf for leaf in leaves]
        self._compiled_for = structure, forms

    def isCompiled(self):
        return self._compiled_for is not None

    def __call__(self, *args, **kwargs):
        if not self.isCompiled():
            self.compile(*args, **kwargs)
        if self.options.is_offline:
            raise Error("Trying to run a model on an offline device")
        leaves, structure = tree_flatten((args, kwargs))
        self._check(leaves, structure)
        count = micro_batches_in_a_call(self.options)
        outputs, self._seconds = [], []
        for number in range(count):
            start = time.perf_counter()
            parts = [_micro_batch(leaf, number, count) for leaf in leaves]
            outputs.append(self._run(*tree_unflatten(parts, structure), number))
            self._seconds.append(time.perf_counter() - start)
        columns = zip(*(tree_flatten(output)[0] for output in outputs))
        return tree_unflatten([*map(self._gathered, columns)], tree_flatten(outputs[0])[1])

    def getLatency(self):
        return min(self._seconds), max(self._seconds), sum(self._seconds) / len(self._seconds)

    def copyWeightsToHost(self):
        pass

    def detachFromDevice(self):
        pass

    def destroy(self):
        self._compiled_for = None

    def _check(self, leaves, structure):
        if structure != self._compiled_for[0]:
            raise Error("Type mismatch: the inputs' containers differ from those compiled for")
        for leaf, form in zip(leaves, self._compiled_for[1]):
            if not torch.is_tensor(leaf):
                if leaf != form:
                    raise Error(f"Value mismatch: {form!r} was compiled in, not {leaf!r}")
            elif leaf.shape != form[0]:
                raise Error(f"Shape mismatch: expected {form[0]} but got {leaf.shape}")
            elif leaf.dtype != form[1]:
                raise Error(f"Data type mismatch: expected {form[1]} but got {leaf.dtype}")

    def _run(self, args, kwargs, number):
        _losses.clear()
        if self._optimizer is None:
            with torch.no_grad():
                return _on_cpu(self.model, args, kwargs)
        output = self.model(*args, **kwargs)
        if not _losses:
            raise Error("Couldn't find a loss in graph. The double knows only identity_loss.")
        per_update = micro_batches_in_a_call(self.options) // self.options.device_iterations
        (_losses[-1].sum() / per_update).backward()
        if (number + 1) % per_update == 0:
            self._optimizer.step()
            self._optimizer.zero_grad()
        return output

    def _gathered(self, tensors):
        mode = self.options.output_mode
        if mode == OutputMode.Default:
            mode = OutputMode.All if self._optimizer is None else OutputMode.Final
        tensors = [tensor.detach().to(_NARROWED.get(tensor.dtype)) for tensor in tensors]
        if mode != OutputMode.All:  # Each replica gives one result.
            replicas = self.options.replication_factor // self.options.input_group_size
            shares = [tensors[replica::replicas] for replica in range(replicas)]
            tensors = [sum(share) if mode == OutputMode.Sum else share[-1] for share in shares]
        return tensors[0] if len(tensors) == 1 else torch.cat(torch.atleast_1d(tensors))


def _micro_batch(leaf, number, count):
    if not torch.is_tensor(leaf):
        return leaf
    return leaf.chunk(count)[number].to(_NARROWED.get(leaf.dtype), copy=True)


def _on_cpu(model, args, kwargs):
    """Old versions of torch have few float16 operations on the CPU, so those run in float32."""
    try:
        return model(*args, **kwargs)
    except RuntimeError as error:
        if "not implemented for 'Half'" not in str(error):
            raise
    args, kwargs = tree_map(_widened, (args, kwargs))
    return copy.deepcopy(model).float()(*args, **kwargs)


def _widened(leaf):
    return leaf.float() if torch.is_tensor(leaf) and leaf.dtype == torch.half else leaf
