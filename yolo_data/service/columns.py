"""A batch as Arrow record batches: a row for each sample, and a column for each field."""

from __future__ import annotations

import math
from typing import Any, Iterator, Mapping, Sequence

import numpy as np

from yolo_data.batch.spec import BatchSpec
from yolo_data.service.protocol import UnavailableError
from yolo_data.support.imports import import_extra

# The receiver joins each message's pieces in a new buffer. One this small stays in the processor's
# cache and is reused by malloc, which makes it cheaper than a whole batch that is not copied again.
_MESSAGE_BYTES = 1_500_000


class Columns:
    """Unless they are deep, pixels travel as uint8, and the client makes any floats."""

    def __init__(self, spec: BatchSpec) -> None:
        self._arrow = arrow = import_extra("pyarrow", "service")
        sent = spec.unfinished
        self.fields, self.batch_bytes = sent.fields, sent.batch_bytes
        self.schema = arrow.schema(
            (name, arrow.list_(arrow.from_numpy_dtype(each.numpy_dtype), math.prod(each.shape[1:])))
            for name, each in self.fields.items()
        )
        self._batch_size = spec.batch_size
        self._rows_per_message = max(_MESSAGE_BYTES * self._batch_size // self.batch_bytes, 1)

    def messages(self, arrays: Sequence[np.ndarray]) -> Iterator[Any]:
        """Cut a batch into record batches. They share its memory, and keep that alive."""
        columns = [
            self._arrow.FixedSizeListArray.from_arrays(self._arrow.array(flat), type=field.type)
            for flat, field in zip(map(np.ravel, arrays), self.schema)
        ]
        whole = self._arrow.RecordBatch.from_arrays(columns, schema=self.schema)
        for start in range(0, self._batch_size, self._rows_per_message):
            yield whole.slice(start, self._rows_per_message)

    def fill(self, arrays: Mapping[str, np.ndarray], messages: Iterator[Any]) -> None:
        """Copy the next batch out of Arrow's buffers, which may not be written to."""
        start = 0
        while start < self._batch_size:
            message = next(messages, None)
            if message is None:
                raise UnavailableError("it ended a reply early")
            message.validate()
            stop = start + message.num_rows
            if message.schema != self.schema or stop > self._batch_size:
                raise UnavailableError("it sent a batch of the wrong shape")
            for name, column in zip(self.fields, message.columns):
                arrays[name][start:stop].reshape(-1)[:] = column.values.to_numpy()
            start = stop
