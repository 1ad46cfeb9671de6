"""Finding what a path in a dataset's own files means, when it may come from another machine."""

from __future__ import annotations

import os
import re
import unicodedata
from collections import Counter, defaultdict
from typing import Iterator, Sequence

from yolo_data.index.layout.splits import split_of

_FOREIGN_START = re.compile(r"/|\.\./|[A-Za-z]:|https?:")
_PROBES = 20


def normalised(written: str) -> str:
    path = written.replace("\\", "/")
    return os.path.expanduser(path) if path[:1] == "~" else path


def tails_of(written: str, home: str) -> Iterator[str]:
    """Drop ever more of a stray prefix: a foreign one, Darknet's `data/`, or the way to `home`.

    The last split name is never dropped, since the rest could lead to another split's images.
    """
    parts = [part for part in written.split("/") if part not in ("", ".")]
    split_places = [place for place, part in enumerate(parts) if split_of(part)]
    for count in range(1, (split_places or [len(parts)])[-1] + 1):
        is_stray = parts[:count] == ["data"] or parts[count - 1] == os.path.basename(home)
        if is_stray or _FOREIGN_START.match(written + "/"):
            yield "/".join(parts[count:])


def located_images(written_paths: Sequence[str], homes: Sequence[str]) -> list[str]:
    """Return an absolute path for each written one, which is relative to one of `homes`.

    All files of a written folder go to one real folder. So a missing file is never replaced by
    another of the same name, and no two written folders are merged by dropping their prefixes.
    """
    places = [os.path.split(normalised(path)) for path in written_paths]
    names_by_folder = defaultdict(list)
    for folder, name in places:
        names_by_folder[folder].append(name)
    direct, found = {}, {}
    for folder, names in names_by_folder.items():
        direct[folder] = [os.path.abspath(os.path.join(home, folder)) for home in homes]
        stripped = [os.path.join(home, tail) for home in homes for tail in tails_of(folder, home)]
        # Darknet's lists are relative to the working folder.
        guesses = [*direct[folder], *map(os.path.abspath, [*stripped, *filter(None, [folder])])]
        probes = names[:: -(-len(names) // _PROBES)]
        hits = (g for g in guesses if any(os.path.exists(_as_stored(g, name)) for name in probes))
        found[folder] = next(hits, guesses[0])
    claims = Counter((found[folder], name) for folder, name in set(places))
    for folder, name in places:
        if claims[found[folder], name] > 1 and found[folder] not in direct[folder]:
            found[folder] = direct[folder][0]
    return [_as_stored(found[folder], name) for folder, name in places]


def _as_stored(folder: str, name: str) -> str:
    """Allow for accents that macOS has taken apart, in the name on disk or in the written one."""
    path = os.path.join(folder, name)
    if name.isascii():
        return path
    spellings = (path, unicodedata.normalize("NFC", path), unicodedata.normalize("NFD", path))
    return next(filter(os.path.exists, spellings), path)
