"""What clients and servers say to each other: messages in JSON, batches in Arrow, and errors."""

from __future__ import annotations

import hashlib
import json
import math
from dataclasses import MISSING, dataclass, fields, replace
from typing import Any, Iterator, Mapping, Sequence

import numpy as np
import torch

from yolo_data.batch.spec import BatchSpec, TaskSpec
from yolo_data.errors import DataError, warn
from yolo_data.layout.letterbox import OutputSize
from yolo_data.layout.levels import ImageForm, Levels
from yolo_data.order.share import Position, parts_in
from yolo_data.storage.textfiles import parse_json
from yolo_data.support.arguments import checked_mode, whole_number
from yolo_data.support.imports import import_extra
from yolo_data.support.wording import quoted

# Raise it when a message changes, or the samples that a request stands for. Each side refuses any
# other version.
VERSION = 2
REQUEST_BYTES = 4096
BATCHES_PER_TICKET = 1024
_IMAGE_DTYPES = {"uint8": torch.uint8, "float16": torch.float16, "float32": torch.float32}
_SPEC_RECORDS: dict[str, Any] = {
    "size": OutputSize,
    "task": TaskSpec,
    "form": ImageForm,
    "levels": Levels,
}
_LARGEST_COUNT = 2**48  # Far past any real epoch or rank, and still exact as a double.
# The receiver joins each message's pieces in a new buffer. One this small stays in the processor's
# cache and is reused by malloc, which makes it cheaper than a whole batch that is not copied again.
_MESSAGE_BYTES = 1_500_000


class UnavailableError(Exception):
    """This server cannot do it now. It may later, or another may. A DataError is final."""

    code = "unavailable"  # It travels with the reason, and the client makes the same error from it.


class FullError(UnavailableError):
    """The server is at one of its limits, which the code names."""

    CLIENTS, MEMORY, CALLS = CODES = ("clients_limit", "memory_limit", "calls_limit")

    def __init__(self, code: str, reason: str) -> None:
        super().__init__(reason)
        self.code = code


class FullServerWarnings:
    """Warns once for each limit that a server reaches. Any thread may use it."""

    def __init__(self) -> None:
        self._first_errors: dict[str, FullError] = {}  # By code.

    def warn_once(self, server: str, error: FullError) -> None:
        if self._first_errors.setdefault(error.code, error) is error:
            warn(
                f"{server} turned a client away because {error}. Clients that take turns are many "
                "times slower. Raise that limit, or add servers and give each rank its own."
            )


@dataclass(frozen=True)
class SampleOptions:
    """All that a client chooses about its samples."""

    mode: str
    batch_size: int | None  # None takes the server's `model.micro_batch_size`.
    seed: int
    rank: int
    world_size: int

    def __post_init__(self) -> None:
        checked_mode(self.mode)
        if self.batch_size is not None:
            whole_number("batch_size", self.batch_size, 1)
        whole_number("seed", self.seed, 0)
        _check_range("world_size", self.world_size, 1, _LARGEST_COUNT)
        _check_range("rank", self.rank, 0, self.world_size - 1)


@dataclass(frozen=True)
class Ticket(SampleOptions):
    """Asks for `count` batches now, and for the others in their range to be prepared."""

    client: str  # Any name that no other client uses. It only finds the work done ahead.
    digest: str  # Of the Description, so that a server that restarts with other data is noticed.
    epoch: int
    step: int
    stop: int | None  # The step at which the range ends. None goes on through every epoch.
    count: int
    earlier: Any = ()  # As in Position. A message may leave it out.

    def __post_init__(self) -> None:
        super().__post_init__()
        _check_text("client", self.client)
        _check_text("digest", self.digest)
        _check_range("epoch", self.epoch, 0, _LARGEST_COUNT)
        _check_range("step", self.step, 0, _LARGEST_COUNT)
        _check_range("count", self.count, 0, BATCHES_PER_TICKET)
        if self.stop is not None:
            whole_number("stop", self.stop, self.step + max(self.count, 1))

    @property
    def position(self) -> Position:
        return Position(self.epoch, self.step, parts_in(self.earlier))

    @property
    def options(self) -> SampleOptions:
        return SampleOptions(self.mode, self.batch_size, self.seed, self.rank, self.world_size)


@dataclass(frozen=True)
class Release:
    """Says that a client has gone, so that its memory is freed at once."""

    client: str

    def __post_init__(self) -> None:
        _check_text("client", self.client)


@dataclass(frozen=True)
class Description:
    """The batches that a client would get. Servers that agree on it are interchangeable."""

    identity: dict[str, Any]  # As in a loader's state.
    image_count: int
    names: list[str]
    files: str  # A digest of the image files.
    spec: dict[str, Any]  # The BatchSpec of a client on the CPU. See `spec_as_json`.
    cuda_image_dtype: str  # All that differs for a client on a GPU.

    @property
    def digest(self) -> str:
        return hashlib.sha256(encoded(self)).hexdigest()

    def spec_on(self, device: torch.device) -> BatchSpec:
        spec = _spec_from_json(self.spec)
        if device.type == "cpu":
            return spec
        return replace(spec, image_dtype=_IMAGE_DTYPES[self.cuda_image_dtype])

    def differences(self, other: Description) -> list[str]:
        """Return a phrase for each thing in which two descriptions differ."""
        ours, theirs = self._facts(), other._facts()
        differences = [
            f"{name} is {ours.get(name)!r:.200} and {theirs.get(name)!r:.200}"
            for name in {**ours, **theirs}
            if ours.get(name) != theirs.get(name)
        ]
        if self.files != other.files:
            differences.append("their image files differ, so copy the dataset again")
        return differences

    def _facts(self) -> dict[str, Any]:
        return {
            **self.identity,
            **{f"spec.{name}": value for name, value in self.spec.items()},
            "image_count": self.image_count,
            "names": self.names,
            "cuda_image_dtype": self.cuda_image_dtype,
        }


def spec_as_json(spec: BatchSpec) -> dict[str, Any]:
    values = {each.name: getattr(spec, each.name) for each in fields(spec)}
    values.update({name: values[name]._asdict() for name in _SPEC_RECORDS})
    return {**values, "image_dtype": spec.images.numpy_dtype.name}


def _spec_from_json(sent: dict[str, Any]) -> BatchSpec:
    values = {**sent, "image_dtype": _IMAGE_DTYPES[sent["image_dtype"]]}
    for name, record_class in _SPEC_RECORDS.items():
        values[name] = record_class(**{key: _frozen(value) for key, value in sent[name].items()})
    return BatchSpec(**values)


def _frozen(value: Any) -> Any:
    return tuple(value) if isinstance(value, list) else value


@dataclass(frozen=True)
class BatchMetadata:
    """Goes with a batch: where it belongs, and what the caller should be told about it."""

    epoch: int
    step: int
    boxes_cut: int
    failures: list[list[Any]]  # The index, path and reason of each image that was left out.

    @property
    def position(self) -> Position:
        return Position(self.epoch, self.step)


class Columns:
    """A batch as Arrow record batches: a row for each sample, and a column for each field.

    Pixels travel as uint8, and the client makes any floats. Deeper ones travel as float32.
    """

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


def encoded(message: Any) -> bytes:
    """Return the JSON of a dict, or of one of the records above."""
    content = message if isinstance(message, dict) else vars(message)
    return json.dumps({"version": VERSION, **content}, sort_keys=True).encode()


def decoded(kind: Any, data: bytes, sender: str) -> Any:
    """Return a message of the class `kind`, or raise DataError."""
    content = parse_json(data.decode(errors="replace"), f"The {sender}'s message")
    if not isinstance(content, dict):
        raise DataError(f"The {sender}'s message must be a JSON object.")
    version = content.pop("version", None)
    if version != VERSION:
        raise DataError(
            f"The {sender} speaks protocol version {version!r:.20}, and not {VERSION}. "
            "Install the same release of yolo_data on both sides."
        )
    required = [each.name for each in fields(kind) if each.default is MISSING]
    optional = {each.name for each in fields(kind) if each.default is not MISSING}
    if content.keys() - optional != set(required):
        raise DataError(
            f"The {sender}'s message must have the keys version, {', '.join(required)}."
        )
    return kind(**content)


def decoded_request(kind: Any, data: Any) -> Any:
    """Read a request from bytes or an Arrow buffer."""
    if len(data) > REQUEST_BYTES:
        raise DataError(f"The request has {len(data)} bytes, and may have {REQUEST_BYTES}.")
    return decoded(kind, bytes(data), "client")


def _check_range(name: str, value: Any, lowest: int, highest: int) -> None:
    if whole_number(name, value, lowest) > highest:
        raise DataError(f"{name} must be at most {highest}, not {value}.")


def _check_text(name: str, value: Any) -> None:
    if not isinstance(value, str):
        raise DataError(f"{name} must be a string, not {quoted(value)}.")
