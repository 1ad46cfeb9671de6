"""Train in Ultralytics' own trainer, with training batches from yolo_data.

    python examples/train_ultralytics.py model=yolo11n.yaml data=path/to/data.yaml epochs=100

It takes the arguments of `yolo train`, for any of the four tasks. In your own code, write

    model.train(data="path/to/data.yaml", trainer=trainer_for(model.task))
"""

import sys

from ultralytics.cfg import parse_key_value_pair
from ultralytics.nn.tasks import guess_model_task

from yolo_data.integrations.ultralytics import trainer_for

Trainer = trainer_for("detect")

if __name__ == "__main__":
    overrides = dict(map(parse_key_value_pair, sys.argv[1:]))
    task = overrides.get("task") or guess_model_task(overrides.get("model"))
    trainer_for(task)(overrides={**overrides, "task": task}).train()
