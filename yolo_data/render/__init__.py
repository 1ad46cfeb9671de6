"""Stage 4: rendering a plan into a batch's memory. It makes no random choice and moves no box."""

from yolo_data.render.cpu import CpuRenderer, UploadingRenderer
from yolo_data.render.gpu import TritonRenderer
from yolo_data.render.scene import Renderer, Scene, scene_for

__all__ = [
    "CpuRenderer",
    "Renderer",
    "Scene",
    "TritonRenderer",
    "UploadingRenderer",
    "scene_for",
]
