"""Where caches live."""

from __future__ import annotations

import os
import sys
from pathlib import Path


def cache_folder(cache_path: str = "") -> Path:
    """Return a split's `cache_path`, else `$YOLO_DATA_CACHE`, else the user's cache folder."""
    chosen = cache_path or os.environ.get("YOLO_DATA_CACHE")
    if not chosen:
        platform_default = "~/Library/Caches" if sys.platform == "darwin" else "~/.cache"
        chosen = os.path.join(os.environ.get("XDG_CACHE_HOME") or platform_default, "yolo_data")
    return Path(os.path.abspath(os.path.expanduser(chosen)))
