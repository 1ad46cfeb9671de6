"""Copying and pickling a loader whose threads, locks and memory cannot be copied."""

from __future__ import annotations

from abc import abstractmethod
from typing import Any, ClassVar, TypeVar

from yolo_data.order.epochs import EpochLoader

Item = TypeVar("Item")
Self = TypeVar("Self")


class Unchanging:
    """A record that is never written to, so that a deep copy may share it."""

    def __deepcopy__(self: Self, memo: dict[int, Any]) -> Self:
        return self


class CopyableLoader(EpochLoader[Item]):
    """A copy takes every attribute but the working parts, which it makes afresh."""

    _WORKING_PARTS: ClassVar[tuple[str, ...]]  # The names of those attributes.

    @property
    @abstractmethod
    def boxes_cut(self) -> int:
        """A copy goes on from this count, so that it does not warn of cut boxes again."""

    @abstractmethod
    def _remake_working_parts(self, boxes_cut: int) -> None:
        """Set those attributes in a copy, without repeating the original's messages."""

    def __getstate__(self) -> dict[str, Any]:
        kept = {name: part for name, part in vars(self).items() if name not in self._WORKING_PARTS}
        progress = self._progress.for_a_copy()
        return {**kept, "_progress": progress, "_boxes_cut_so_far": self.boxes_cut}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        self._remake_working_parts(vars(self).pop("_boxes_cut_so_far"))
