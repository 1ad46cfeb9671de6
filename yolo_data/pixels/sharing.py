"""Which loaders may share a `ram` cache, when nobody has checked that the files are unchanged.

A cache is named after the versions of its files, so a loader that has checked those joins no
outdated one. With `dataset.trust_cache` the versions may be old. Such a loader shares only with
its counterparts in the other ranks of its job, which are opened at about the same time.
"""

from __future__ import annotations

import os
import uuid
from collections import Counter

from yolo_data.index import Index
from yolo_data.pixels.budget import local_ranks

# Launchers give all ranks the same values, which no other running job has.
_JOB_VARIABLES = ("MASTER_ADDR", "MASTER_PORT", "PMIX_NAMESPACE")
_times_opened: Counter[str] = Counter()  # By an index's origin.


def sharing_scope(index: Index, world_size: int = 1) -> str:
    """Return a name that loaders must have in common to share. Call it once for each loader."""
    if not any(part.request and part.request.dataset.trust_cache for part in index.parts):
        return ""
    job = [os.environ.get(name, "") for name in _JOB_VARIABLES]
    if not any(job) or max(world_size, local_ranks()) == 1:
        return uuid.uuid4().hex
    _times_opened[index.origin] += 1
    return ascii((*job, _times_opened[index.origin]))
