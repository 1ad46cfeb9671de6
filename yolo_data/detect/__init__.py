"""YOLOv4-P5, and the scoring of any detector. The data pipeline never imports this package."""

from yolo_data.detect.evaluation.coco_scores import CocoScores
from yolo_data.detect.evaluation.evaluator import Evaluator
from yolo_data.detect.yolov4.checkpoint import load_model
from yolo_data.detect.yolov4.model import Detections, Yolov4P5

__all__ = ["CocoScores", "Detections", "Evaluator", "Yolov4P5", "load_model"]
