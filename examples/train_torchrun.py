"""Train a torchvision detector in plain PyTorch, on one process or many.

    torchrun --nproc_per_node 2 examples/train_torchrun.py path/to/data

Kill it at any moment and run it again. It goes on from its last checkpoint, with the batches that
an unbroken run would have seen. With other processes or another batch size, it goes on with the
samples that are left of the epoch.
"""

import argparse
import os
from pathlib import Path

import torch
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel
from torchvision.models.detection import fasterrcnn_mobilenet_v3_large_fpn

from yolo_data import Loader, load_config


def detector(class_count, image_size):
    return fasterrcnn_mobilenet_v3_large_fpn(
        weights_backbone=None,
        num_classes=class_count + 1,  # Class 0 is the background.
        min_size=image_size,
        max_size=image_size,
    )


def save(checkpoint, path):
    """Replace the file in one step, so that a kill leaves the old checkpoint or the new one."""
    partial = path.with_name(path.name + ".partial")
    with partial.open("wb") as file:
        torch.save(checkpoint, file)
        file.flush()
        os.fsync(file.fileno())
    partial.replace(path)


def train(options, build_model=detector):
    rank, world_size = dist.get_rank(), dist.get_world_size()
    cfg = load_config(options.config, options.overrides)
    # A loader that cannot draw on this GPU draws on the CPU, so it does not choose for the model.
    device = "cuda" if dist.get_backend() == "nccl" else "cpu"
    with Loader(options.data, cfg, seed=options.seed) as loader:  # It finds its rank and its GPU.
        torch.manual_seed(options.seed)
        model = build_model(len(loader.index.names), cfg.model.image_size).to(device)
        optimizer = torch.optim.AdamW(model.parameters(), options.learning_rate)
        parts = {"model": model, "optimizer": optimizer, "loader": loader}
        step = 0
        if options.checkpoint.exists():  # Every rank loads what rank 0 saved.
            checkpoint = torch.load(options.checkpoint, "cpu", weights_only=True)
            step = checkpoint["step"]
            for name, part in parts.items():
                part.load_state_dict(checkpoint[name])
        parallel_model = DistributedDataParallel(model)

        epochs = cfg.training.epochs
        while (epoch := loader.epoch) < epochs:
            for batch in loader:  # After a resume, the rest of the epoch.
                # The model draws random numbers too. Seeded by position, they need no saving.
                torch.manual_seed((options.seed << 40) + step * world_size + rank)
                loss = sum(parallel_model(*batch.to(device).to_torchvision()).values())
                optimizer.zero_grad()
                loss.backward()
                optimizer.step()
                step += 1
                if rank == 0 and (step % options.save_every == 0 or loader.epoch == epochs):
                    states = {name: part.state_dict() for name, part in parts.items()}
                    save({**states, "step": step}, options.checkpoint)
                    print(f"Epoch {epoch}, step {step}: loss {loss.item():.4f}", flush=True)


def parse(arguments=None):
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("data")
    parser.add_argument("overrides", nargs="*", help="KEY VALUE ..., such as training.epochs 10")
    parser.add_argument("--config")
    parser.add_argument("--checkpoint", type=Path, default=Path("checkpoint.pt"))
    parser.add_argument("--save-every", type=int, default=100, help="in steps")
    parser.add_argument("--learning-rate", type=float, default=1e-4)
    parser.add_argument("--seed", type=int, default=0)
    return parser.parse_intermixed_args(arguments)


if __name__ == "__main__":
    options = parse()
    options.checkpoint.parent.mkdir(parents=True, exist_ok=True)
    if torch.cuda.is_available():
        torch.cuda.set_device(int(os.environ["LOCAL_RANK"]))
    dist.init_process_group("nccl" if torch.cuda.is_available() else "gloo")
    train(options)
    dist.destroy_process_group()
