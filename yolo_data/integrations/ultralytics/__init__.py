"""Ultralytics' own trainers, with training batches from yolo_data.

    model = YOLO("yolo11n-seg.pt")
    model.train(data="data.yaml", trainer=trainer_for(model.task))

Ultralytics is under the AGPL. Nothing else in the package imports it.
"""

from yolo_data.integrations.ultralytics.trainers import TESTED_VERSIONS, trainer_for

__all__ = ["TESTED_VERSIONS", "trainer_for"]
