"""Stage 3: decoded images, kept for as long as the plan needs them. It knows nothing of boxes."""

from yolo_data.pixels.decoder import HostDecoder, UndecodableError
from yolo_data.pixels.gpu_decoder import GpuDecoder
from yolo_data.pixels.memory_cache import MemoryCache
from yolo_data.pixels.pool import EmptySlots, ImagePool, Lease

__all__ = [
    "EmptySlots",
    "GpuDecoder",
    "HostDecoder",
    "ImagePool",
    "Lease",
    "MemoryCache",
    "UndecodableError",
]
