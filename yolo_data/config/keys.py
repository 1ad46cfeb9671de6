"""How a config key is declared: as a field of a frozen section, made by `key`."""

from __future__ import annotations

from dataclasses import dataclass, field, fields, is_dataclass
from typing import Any, Callable, Iterator, NamedTuple

from yolo_data.config.values import TYPE_BY_DEFAULT, ValueType
from yolo_data.errors import DataError
from yolo_data.support.wording import quoted

UNUSED = "These keys have no effect. They are accepted so that Graphcore's files load."
AUTO = "auto"  # As a value, it leaves the key to the dataset.


class Range(NamedTuple):
    holds: Callable[[Any], bool]
    wording: str  # Completes "must be ...".
    only_when_saved: bool = False  # Any value passes while the key has no effect on the samples.


def between(low: float, high: float) -> Range:
    return Range(lambda value: low <= value <= high, f"from {low} to {high}")


def below(limit: float) -> Range:
    return Range(lambda value: 0 <= value < limit, f"at least 0 and below {limit}")


def at_least(low: float) -> Range:
    return Range(lambda value: value >= low, f"at least {low}")


def one_of(*choices: Any) -> Range:
    return Range(lambda value: value in choices, "one of " + ", ".join(map(str, choices)))


FRACTION = between(0, 1)


class Use(NamedTuple):
    """A key, as one loader uses it."""

    value: Any
    default: Any
    settings: Any  # All of them.
    is_training: bool
    augments: bool


class Saved(NamedTuple):
    """A key's part in a loader's state, which resumes only if all such parts are equal."""

    wording: str  # When it is there, for the docs.
    value: Callable[[Use], Any]  # None leaves it out.
    name: str = ""  # The default is the last part of the key.
    if_absent: str = ""  # The value that resumes a state without it, if that is not the default.


# A new key that changes the samples needs a rule that leaves out its default, as this one does.
# Otherwise the states that users have saved would stop loading.
IF_AUGMENTING_AND_CHANGED = Saved(
    "with `data_aug`, if changed",
    lambda use: use.value if use.augments and use.value != use.default else None,
)
IF_CHANGED = Saved("if changed", lambda use: use.value if use.value != use.default else None)
IF_AUGMENTING = Saved("with `data_aug`", lambda use: use.value if use.augments else None)
AS_MAX_BBOX = Saved("always", lambda use: use.value, "max_bbox")
AS_CLOSING_EPOCH = Saved(
    "with `data_aug` and `close_mosaic`",
    lambda use: use.settings.closing_epoch if use.augments else None,
    "training.epochs - close_mosaic",
)


@dataclass(frozen=True)
class Key:
    default: Any
    meaning: str  # Full sentences, which may hold Markdown. The docs' table shows them.
    allowed: Range | None
    saved: Saved | None
    value_type: ValueType
    auto: float | None  # What `auto` stands for until the dataset decides, if the key takes it.

    def checked(self, name: str, value: Any) -> Any:
        """Return `value` as this key's type, or raise a DataError that names the key."""
        if self.auto is not None and str(value).lower() == AUTO:
            return AUTO
        try:
            converted = self.value_type.convert(value)
        except (KeyError, TypeError, ValueError):
            raise DataError(
                f"{name} must be {self.value_type.wording}, not {quoted(value)}."
            ) from None
        if self.allowed and not self.allowed.only_when_saved:
            self.check_range(name, converted)
        return converted

    def check_range(self, name: str, value: Any) -> None:
        if self.allowed and not self.allowed.holds(value):
            raise DataError(f"{name} must be {self.allowed.wording}, not {quoted(value)}.")


def key(
    default: Any,
    meaning: str,
    allowed: Range | None = None,
    saved: Saved | None = None,
    value_type: ValueType | None = None,
    auto: float | None = None,
) -> Any:
    """Declare a key. Its type is that of its default, and a list's default is a tuple."""
    value_type = value_type or TYPE_BY_DEFAULT[type(default)]
    declared = Key(default, meaning, allowed, saved, value_type, auto)
    return field(default=default, metadata={"key": declared})


def keys_of(section: Any, prefix: str = "") -> Iterator[tuple[str, Key]]:
    """Yield the dotted name and the declaration of every key in a section, and in those below."""
    for each in fields(section):
        if is_dataclass(each.default):
            yield from keys_of(each.default, f"{prefix}{each.name}.")
        elif "key" in each.metadata:
            yield f"{prefix}{each.name}", each.metadata["key"]
