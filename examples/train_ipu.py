"""Train a tiny detector on an IPU. train_gpu.py is the same loop on a GPU.

python examples/train_ipu.py path/to/data model.image_size 256 ipuopts.device_iterations 4

It needs Graphcore's SDK, and has not run on IPU hardware.
"""

import argparse

import poptorch
import torch
from tiny_detector import TinyDetector

from yolo_data import load_config
from yolo_data.ipu import IpuLoader


class IpuDetector(TinyDetector):
    def forward(self, images, labels):
        return poptorch.identity_loss(super().forward(images, labels), reduction="none")


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("data", help="a YOLO, COCO or Pascal VOC dataset")
    parser.add_argument("overrides", nargs="*", metavar="KEY VALUE", help="config keys to change")
    arguments = parser.parse_args()
    defaults = ["training.epochs", 3, "model.precision", "single"]  # The model is float32.
    cfg = load_config(None, [*defaults, *arguments.overrides])
    torch.manual_seed(0)

    with IpuLoader(arguments.data, cfg) as loader:
        model = IpuDetector(cfg.model.input_channels, len(loader.index.names))
        optimizer = poptorch.optim.SGD(model.parameters(), cfg.training.initial_lr, momentum=0.9)
        step = poptorch.trainingModel(model, loader.options, optimizer)
        micro_batches = len(loader) * loader.batch_size // cfg.model.micro_batch_size
        for epoch in range(cfg.training.epochs):
            total = 0
            for batch in loader:
                # One call runs several micro-batches with their updates, and sums their losses.
                total += step(batch.images, batch.labels).sum()
            print(f"epoch {epoch}: loss {total / micro_batches:.4f}")


if __name__ == "__main__":  # PopTorch's loading process imports this file again.
    main()
