"""Stage 3: decoded images, kept for as long as the plan needs them. It knows nothing of boxes."""

from typing import TYPE_CHECKING

from yolo_data.pixels.decoded_form import DecodedForm
from yolo_data.pixels.decoder import HostDecoder
from yolo_data.pixels.formats import UndecodableError
from yolo_data.support.lazy_names import lazy_names

if TYPE_CHECKING:
    from yolo_data.pixels.gpu_decoder import GpuDecoder
    from yolo_data.pixels.memory_cache import MemoryCache
    from yolo_data.pixels.pool import EmptySlots, ImagePool, Lease
else:  # These need torch, and decoding on the host does not.
    __getattr__, __dir__ = lazy_names(
        __name__,
        {
            "EmptySlots": ".pool",
            "GpuDecoder": ".gpu_decoder",
            "ImagePool": ".pool",
            "Lease": ".pool",
            "MemoryCache": ".memory_cache",
        },
    )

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
