"""Stage 3: decoded images, kept for as long as the plan needs them. It knows nothing of boxes."""

from yolo_data.pixels.decoded_form import DecodedForm
from yolo_data.pixels.decoder import HostDecoder
from yolo_data.pixels.formats import UndecodableError
from yolo_data.pixels.gpu_decoder import GpuDecoder
from yolo_data.pixels.memory_cache import MemoryCache
from yolo_data.pixels.pool import EmptySlots, ImagePool, Lease

__all__ = [
    "DecodedForm",
    "EmptySlots",
    "GpuDecoder",
    "HostDecoder",
    "ImagePool",
    "Lease",
    "MemoryCache",
    "UndecodableError",
]
