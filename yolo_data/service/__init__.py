"""Batches made on other machines, and sent by Apache Arrow Flight. See `yolo-data serve`."""

from yolo_data.service.ray_pool import RayPool
from yolo_data.service.remote_loader import RemoteLoader

__all__ = ["RayPool", "RemoteLoader"]
