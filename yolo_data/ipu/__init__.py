"""Feeding Graphcore's IPUs through PopTorch, which is imported only when it is used."""

from yolo_data.ipu.loader import IpuLoader, wrap
from yolo_data.ipu.options import combined_batch_size, is_available, options_from_config

__all__ = ["IpuLoader", "combined_batch_size", "is_available", "options_from_config", "wrap"]
