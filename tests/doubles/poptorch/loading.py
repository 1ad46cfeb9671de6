"""poptorch.DataLoader: its arguments, and the combined batch."""

import torch

from .enums import DataLoaderMode
from .options import Options, micro_batches_in_a_call
from .ring import Accessor


class DataLoader(torch.utils.data.DataLoader):
    def __init__(
        self,
        options,
        dataset,
        batch_size=1,
        shuffle=None,
        num_workers=0,
        drop_last=True,
        persistent_workers=None,
        auto_distributed_partitioning=True,
        mode=DataLoaderMode.Sync,
        async_options=None,
        **kwargs,
    ):
        assert isinstance(options, Options)
        options.freeze()
        self.combinedBatchSize = None
        if batch_size is not None:
            self.combinedBatchSize = batch_size * micro_batches_in_a_call(options)
            self.options = options
        processes = options.Distributed.numProcesses
        if auto_distributed_partitioning and processes > 1:
            assert not isinstance(dataset, torch.utils.data.IterableDataset), (
                "auto_distributed_partitioning not supported for IterableDataset"
            )
            assert batch_size is not None, "batch_size=None needs auto_distributed_partitioning off"
            assert not shuffle or hasattr(options, "random_seed"), "Shuffling needs randomSeed"
            share = len(dataset) // processes
            first = options.Distributed.processId * share
            dataset = torch.utils.data.Subset(dataset, range(first, first + share))
        if persistent_workers is None:
            persistent_workers = num_workers > 0
        super().__init__(
            dataset,
            batch_size=self.combinedBatchSize,
            shuffle=shuffle,
            num_workers=num_workers,
            drop_last=drop_last,
            persistent_workers=persistent_workers,
            **kwargs,
        )
        self._accessor = None
        if mode != DataLoaderMode.Sync:
            is_rebatched = mode == DataLoaderMode.AsyncRebatched or not drop_last
            if is_rebatched and (self.combinedBatchSize or 1) > 1:
                raise NotImplementedError("The double does not rebatch.")
            assert "rebatched_size" not in (async_options or {})
            self._accessor = Accessor(self, **(async_options or {}))

    def __iter__(self):
        # The child's copy was made before there was an accessor.
        return super().__iter__() if self._accessor is None else iter(self._accessor)

    def terminate(self):
        if self._accessor is not None:
            self._accessor.terminate()
