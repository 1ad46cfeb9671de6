"""The names that splits go by."""

from __future__ import annotations

_ALIASES = {
    "train": ("train", "train2017", "training"),
    "val": ("val", "valid", "validation", "val2017"),
    "test": ("test", "test2017", "testing"),
}
SPLIT_NAMES = tuple(alias for aliases in _ALIASES.values() for alias in aliases)


def aliases_of(split: str) -> tuple[str, ...]:
    """Return `split`, and then its other names."""
    group = next((aliases for aliases in _ALIASES.values() if split in aliases), ())
    return (split, *(alias for alias in group if alias != split))
