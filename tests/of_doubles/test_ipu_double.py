"""The double has PopTorch's traps. If it lost one, the tests that rely on it would prove less."""

import os
import time

import pytest
import torch


class Naive(torch.utils.data.IterableDataset):
    def __init__(self):
        self.epoch, self.shared_epoch = 0, torch.zeros(()).share_memory_()

    def __iter__(self):
        stamp = torch.tensor([os.getpid(), self.epoch, int(self.shared_epoch)])
        for step in range(3):
            yield torch.full((2,), step), stamp
        yield torch.tensor([3.9]), stamp


def test_the_ring_loses_epochs_casts_broadcasts_and_overwrites(poptorch):
    dataset, options = Naive(), poptorch.Options()
    whole = {"batch_size": None, "drop_last": False, "mode": poptorch.DataLoaderMode.Async}
    loader = poptorch.DataLoader(options, dataset, **whole, async_options={"buffer_size": 6})
    try:
        # A batch's values hold only until the next batch is asked for.
        first, values = zip(*((batch, batch[0].tolist()) for batch in loader))
        assert type(first[0]) is list and values[3] == [3, 3]
        deadline = time.monotonic() + 60
        while first[0][0][0] != 2:  # The child runs on into the next epoch, over the first batch.
            assert time.monotonic() < deadline
            time.sleep(0.01)
        dataset.epoch = 1
        dataset.shared_epoch += 1
        stamps = [next(iter(loader))[1].tolist() for _ in range(2)]
        assert stamps[0][0] != os.getpid() and [stamp[1:] for stamp in stamps] == [[0, 0], [0, 1]]
    finally:
        loader.terminate()
    with pytest.raises(AttributeError, match="frozen"):
        options.Training.gradientAccumulation(2)
    dataset.unpicklable = lambda: None
    with pytest.raises(Exception, match=r"pickle|local"):
        poptorch.DataLoader(options, dataset, **whole)


def test_the_loader_checks_its_arguments(poptorch):
    with pytest.raises(ValueError, match="drop_last"):
        poptorch.DataLoader(poptorch.Options(), Naive(), batch_size=None)
    options = poptorch.Options()
    options.Distributed.configureProcessId(1, 2)
    with pytest.raises(AssertionError, match="IterableDataset"):
        poptorch.DataLoader(options, Naive(), batch_size=None, drop_last=False)


def test_a_model_sees_micro_batches_of_the_form_it_was_compiled_for(poptorch):
    model = poptorch.inferenceModel(
        lambda x: x - x.max(), poptorch.Options().deviceIterations(2).replicationFactor(2)
    )
    with pytest.raises(AssertionError, match="Invalid batch dimension"):
        model.compile(torch.arange(6))
    output = model(torch.arange(8))
    assert output.tolist() == [-1, 0] * 4 and output.dtype == torch.int32
    for wrong, message in ((torch.arange(4), "Shape"), (torch.ones(8), "Data type")):
        with pytest.raises(poptorch.Error, match=f"{message} mismatch"):
            model(wrong)
