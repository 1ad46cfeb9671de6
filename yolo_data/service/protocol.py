"""What clients and servers say to each other, apart from the batches. It is all JSON."""

from __future__ import annotations

import hashlib
import json
from dataclasses import asdict, dataclass, field, fields, replace
from typing import Any, Mapping

import torch

from yolo_data.batch.framing import warps
from yolo_data.batch.spec import BatchSpec, TaskSpec
from yolo_data.errors import DataError
from yolo_data.index import Index
from yolo_data.layout.letterbox import FILL, OutputSize
from yolo_data.layout.levels import USUAL_FORM, ImageForm, Levels
from yolo_data.order.share import Position, parts_in
from yolo_data.storage.textfiles import parse_json
from yolo_data.support.arguments import whole_number
from yolo_data.support.wording import quoted

VERSION = 1  # Raise it when a message changes, or the samples that a request stands for.
REQUEST_BYTES = 4096
BATCHES_PER_TICKET = 1024
_IMAGE_DTYPES = {"uint8": torch.uint8, "float16": torch.float16, "float32": torch.float32}
_LARGEST_COUNT = 2**48  # Far past any real epoch or rank, and still exact as a double.


class UnavailableError(Exception):
    """This server cannot do it now. It may later, or another may. A DataError is final."""


@dataclass(frozen=True)
class SampleOptions:
    """All that a client chooses about its samples."""

    mode: str
    batch_size: int | None  # None takes the server's `model.micro_batch_size`.
    seed: int
    rank: int
    world_size: int

    def __post_init__(self) -> None:
        if self.mode not in ("train", "test", "val"):
            raise DataError(f"mode must be 'train', 'test' or 'val', not {quoted(self.mode)}.")
        if self.batch_size is not None:
            whole_number("batch_size", self.batch_size, 1)
        whole_number("seed", self.seed, 0)
        _check_range("world_size", self.world_size, 1, _LARGEST_COUNT)
        _check_range("rank", self.rank, 0, self.world_size - 1)


@dataclass(frozen=True)
class Ticket(SampleOptions):
    """Asks for `count` batches now, and for the rest of their range to be prepared."""

    client: str  # Any name that no other client uses. It only finds the work done ahead.
    digest: str  # Of the Description, so that a server that restarts with other data is noticed.
    epoch: int
    step: int
    stop: int | None  # The step at which the range ends. None goes on through every epoch.
    count: int
    # Clients of release 0.2.0 know only four fields, and so does a ticket without this key.
    wants_task: bool = field(default=False, metadata={"optional": True})
    # Nor do they know of deep, normalised or stretched images.
    knows_form: bool = field(default=False, metadata={"optional": True})
    earlier: Any = field(default=(), metadata={"optional": True})  # The parts of its Position.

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

    run: dict[str, Any]  # As in a loader's state.
    image_count: int
    names: list[str]
    image_shape: list[int]  # B, C, H, W
    max_bbox: int
    dtypes: dict[str, str]  # Of the images that the caller gets, by the type of its device.
    # A digest of the image files. It travels in the reply to `health`, to which keys may be added.
    files: str = field(default="", metadata={"optional": True})

    @property
    def digest(self) -> str:
        return hashlib.sha256(encoded(self)).hexdigest()

    @property
    def without_files(self) -> Description:
        return replace(self, files="")

    @classmethod
    def of(cls, specs: Mapping[str, BatchSpec], run: dict[str, Any], index: Index) -> Description:
        """`specs` are those of a client's batches on "cpu" and on "cuda"."""
        dtypes = {kind: spec.images.numpy_dtype.name for kind, spec in specs.items()}
        shape, max_bbox = list(specs["cpu"].images.shape), specs["cpu"].max_bbox
        return cls(run, len(index), list(index.names), shape, max_bbox, dtypes)

    def spec_on(self, device: torch.device) -> BatchSpec:
        batch_size, channels, height, width = self.image_shape
        dtype = _IMAGE_DTYPES[self.dtypes["cpu" if device.type == "cpu" else "cuda"]]
        size, is_training = OutputSize(width, height), self.run["mode"] == "train"
        task = TaskSpec(**{key: self.run[key] for key in TaskSpec._fields if key in self.run})
        run = {"fill": FILL, "value_range": (), **USUAL_FORM._asdict(), **self.run}
        form = ImageForm(run["fit"], tuple(run["mean"]), tuple(run["std"]))
        levels = Levels.of(run["value_range"], run["fill"], channels, dtype.is_floating_point)
        shapes = (batch_size, channels, size, dtype, self.max_bbox)
        return BatchSpec(*shapes, is_training, task, form, levels, warps(self.run))

    def differences(self, other: Description) -> list[str]:
        ours, theirs = self._facts(), other._facts()
        differences = [
            f"{name} is {ours.get(name)!r:.200} and {theirs.get(name)!r:.200}"
            for name in {**ours, **theirs}
            if ours.get(name) != theirs.get(name)
        ]
        if self.files != other.files:
            differences.append(
                "their image files differ, so copy the dataset again"
                if self.files and other.files
                else "one does not describe its image files, so upgrade yolo_data on it"
            )
        return differences

    def _facts(self) -> dict[str, Any]:
        facts = asdict(self.without_files)
        return {**facts.pop("run"), **facts}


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


def encoded(message: Any) -> bytes:
    content = message
    if not isinstance(message, dict):
        unused = [name for name in _optional_keys(message) if not getattr(message, name)]
        content = {name: value for name, value in vars(message).items() if name not in unused}
    return json.dumps({"version": VERSION, **content}, sort_keys=True).encode()


def decoded(kind: Any, data: bytes, sender: str) -> Any:
    """Return a message of the class `kind`, or raise DataError."""
    content = parse_json(data.decode(errors="replace"), f"The {sender}'s message", dict)
    if not isinstance(content, dict):
        raise DataError(f"The {sender}'s message must be a JSON object.")
    version = content.pop("version", None)
    if version != VERSION:
        raise DataError(
            f"The {sender} speaks protocol version {version!r:.20}, and not {VERSION}. "
            "Install the same release of yolo_data on both sides."
        )
    keys = [each.name for each in fields(kind) if each.name not in _optional_keys(kind)]
    if content.keys() - _optional_keys(kind) != set(keys):
        raise DataError(f"The {sender}'s message must have the keys version, {', '.join(keys)}.")
    return kind(**content)


def request_in(kind: Any, data: Any) -> Any:
    """Read a request from bytes or an Arrow buffer."""
    if len(data) > REQUEST_BYTES:
        raise DataError(f"The request has {len(data)} bytes, and may have {REQUEST_BYTES}.")
    return decoded(kind, bytes(data), "client")


def _optional_keys(message: Any) -> set[str]:
    return {each.name for each in fields(message) if each.metadata.get("optional")}


def _check_range(name: str, value: Any, lowest: int, highest: int) -> None:
    if whole_number(name, value, lowest) > highest:
        raise DataError(f"{name} must be at most {highest}, not {value}.")


def _check_text(name: str, value: Any) -> None:
    if not isinstance(value, str):
        raise DataError(f"{name} must be a string, not {quoted(value)}.")
