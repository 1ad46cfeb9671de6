"""YOLOv4-P5, and the scoring of any detector. The data pipeline never imports this package."""

from yolo_data.detect.checkpoint import load_model
from yolo_data.detect.coco_scores import CocoScores
from yolo_data.detect.evaluator import Evaluator
from yolo_data.detect.model import Yolov4P5
from yolo_data.detect.nms import Detections

__all__ = ["CocoScores", "Detections", "Evaluator", "Yolov4P5", "load_model"]
