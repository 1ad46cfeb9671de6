"""Scoring a dataset with a detector that finds its true boxes."""

import json

import torch

from tests.helpers import config
from yolo_data import Loader
from yolo_data.detect import Detections, Evaluator


def true_boxes(batch):
    scores = torch.ones_like(batch.labels[..., :1])
    rows = torch.cat([batch.corners(), scores, batch.classes()[..., None]], -1)
    return Detections(rows, batch.mask().sum(1))


def evaluated(data, cfg=None, detect=true_boxes, **arguments):
    evaluator = Evaluator(data, cfg or config(), **arguments)
    with Loader(data, cfg or config(), mode="test", device="cpu") as loader:
        for batch in loader:
            evaluator.add(batch, detect(batch))
    return evaluator


def results_of(evaluator, file):
    evaluator.save_results(file)
    return json.loads(file.read_text())
