"""What a check has found. Each finding has a kind, by which a user can let it pass."""

from __future__ import annotations

import difflib
from typing import Any, Iterable, NamedTuple

from yolo_data.check.leaks import LeakKind
from yolo_data.errors import DataError
from yolo_data.index.notes import Kind
from yolo_data.support.wording import quoted

MISSING_SPLIT = "missing_split"
REFUSED_CONFIG = "refused_config"
NO_BOXES = "no_boxes"
POLYGONS_AS_BOXES = "polygons_as_boxes"
MAX_BBOX = "max_bbox"
LOST_OBJECTS = "lost_objects"
FILTERED_BOXES = "filtered_boxes"


class Finding(NamedTuple):
    kind: str
    message: str
    is_error: bool = False


def name_of(kind: Kind) -> str:
    return kind.name.lower()


KINDS = frozenset(
    [
        *map(name_of, Kind),
        *(kind.value for kind in LeakKind),
        *(MISSING_SPLIT, REFUSED_CONFIG, NO_BOXES, POLYGONS_AS_BOXES),
        *(MAX_BBOX, LOST_OBJECTS, FILTERED_BOXES),
    ]
)


def checked_kinds(ignore: Any) -> frozenset[str]:
    """Read one kind or several. A misspelt one is refused, or it would silently ignore nothing."""
    is_several = isinstance(ignore, Iterable) and not isinstance(ignore, str)
    kinds = set()
    for given in ignore if is_several else [ignore]:
        for word in (name_of(given) if isinstance(given, Kind) else str(given)).split(","):
            kind = word.strip().lower().replace("-", "_")
            if kind not in KINDS:
                nearest = difflib.get_close_matches(kind, KINDS, n=1)
                if nearest:
                    hint = f"Did you mean {nearest[0]}?"
                else:
                    hint = f"The kinds are {', '.join(sorted(KINDS))}."
                raise DataError(f"{quoted(word)} is not a kind of finding to ignore. {hint}")
            kinds.add(kind)
    return frozenset(kinds)
