"""One rank of the job in test_distributed.py. It runs the example, and records what it is given."""

import hashlib
import json
import os
import signal
import sys
from dataclasses import replace
from pathlib import Path
from unittest import mock

import torch.distributed as dist

from tests.helpers import config
from tests.training import example, tiny_detector
from yolo_data import DataError, Loader, open_index
from yolo_data.detect import Evaluator

KILLED_AT = 8  # Epoch 1, batch 3. The last checkpoint is then that of step 6.
OVERRIDES = {
    "model.image_size": 48,
    "model.micro_batch_size": 2,
    "training.epochs": 3,
    "dataset.train.cache_data": "disk",
}


def digest(images, targets):
    tensors = [*images, *(tensor for target in targets for tensor in target.values())]
    return hashlib.sha256(b"".join(tensor.numpy().tobytes() for tensor in tensors)).hexdigest()


def run(data, folder, name, checkpoint, killed_at=None, keys=()):
    seen = []

    def record(model, batch):
        if len(seen) == killed_at and dist.get_rank() == 1:
            os.kill(os.getpid(), signal.SIGKILL)
        seen.append(digest(*batch))
        with open(folder / f"{name}.{dist.get_rank()}", "a") as file:
            print(seen[-1], file=file)
        with open(folder / f"{name}.samples.{dist.get_rank()}", "a") as file:
            print(*(digest([image], [target]) for image, target in zip(*batch)), file=file)

    def build_model(class_count, image_size):
        model = tiny_detector(class_count, image_size)
        model.register_forward_pre_hook(record)
        return model

    script = example("train_torchrun")
    pairs = [item for pair in OVERRIDES.items() for item in pair]
    arguments = [data, "--checkpoint", folder / checkpoint, "--save-every", 3, *pairs, *keys]
    script.train(script.parse([str(argument) for argument in arguments]), build_model)


def validate(data, folder):
    shard = {"rank": dist.get_rank(), "world_size": dist.get_world_size()}
    seen = {
        name: [batch.indices.tolist() for batch in Loader(data, config(), mode="test", **arguments)]
        for name, arguments in {"sharded": shard, "alone": {}}.items()
    }
    (folder / f"validated.{dist.get_rank()}").write_text(json.dumps(seen))


def evaluate(data, folder):
    shard = {"rank": dist.get_rank(), "world_size": dist.get_world_size()}
    evaluator = Evaluator(data, config())
    for batch in Loader(data, config(), mode="test", **shard):
        evaluator.add(batch, batch.to_torchvision()[1])
    evaluator.gather()
    scores = evaluator.coco_scores()
    (folder / f"scored.{dist.get_rank()}").write_text(f"{scores.image_count} {scores.map:.4f}")


def disagree(data, folder):
    """Let rank 0 run a loader alone, and then give the ranks 10 and 11 images of one dataset."""
    index, rank = open_index(data), dist.get_rank()
    if rank == 0:
        list(Loader(index.select(fraction=0.5), config()))
    own = replace(index.select(images=list(range(10 + rank))), origin="the dataset")
    try:
        list(Loader(own, config()))
    except DataError as error:
        (folder / f"refused.{rank}").write_text(str(error))
    dist.barrier()


def loader_without_a_launcher(data):
    """Make a loader as a script does before Lightning spawns its ranks."""
    with mock.patch.dict(os.environ, RANK="", WORLD_SIZE=""):
        return Loader(data, config(), seed=5)


if __name__ == "__main__":
    stage, data, folder = sys.argv[1], sys.argv[2], Path(sys.argv[3])
    early_loader = loader_without_a_launcher(data) if stage == "second" else None
    dist.init_process_group("gloo")
    if stage == "first":
        run(data, folder, "unbroken", "unbroken.pt")
        validate(data, folder)
        run(data, folder, "killed", "broken.pt", KILLED_AT)
    elif stage == "elastic":
        keys = ["model.micro_batch_size", 3, "training.epochs", 2]
        run(data, folder, "elastic", "elastic.pt", keys=keys)
        evaluate(data, folder)
    else:
        run(data, folder, "resumed", "broken.pt")
        seen = [batch.indices.tolist() for batch in early_loader]
        (folder / f"early.{dist.get_rank()}").write_text(json.dumps(seen))
        disagree(data, folder)
    dist.destroy_process_group()
