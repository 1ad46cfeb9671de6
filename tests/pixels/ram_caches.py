"""What the tests of the `ram` and `auto` caches share."""

from yolo_data.pixels import ram_cache
from yolo_data.pixels.segments import found_segments


def cache_count():
    with found_segments(ram_cache.PREFIX) as segments:
        return len(segments)
