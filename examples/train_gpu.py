"""Train a tiny detector on a GPU, or else on the CPU. train_ipu.py is the same loop on an IPU.

python examples/train_gpu.py path/to/data model.image_size 256 training.epochs 3
"""

import argparse

import torch
from tiny_detector import TinyDetector

from yolo_data import Loader, load_config


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("data", help="a YOLO, COCO or Pascal VOC dataset")
    parser.add_argument("overrides", nargs="*", metavar="KEY VALUE", help="config keys to change")
    arguments = parser.parse_args()
    cfg = load_config(None, ["training.epochs", 3, *arguments.overrides])
    torch.manual_seed(0)

    with Loader(arguments.data, cfg) as loader:
        model = TinyDetector(cfg.model.input_channels, len(loader.index.names)).to(loader.device)
        optimizer = torch.optim.SGD(model.parameters(), cfg.training.initial_lr, momentum=0.9)
        for epoch in range(cfg.training.epochs):
            total = 0
            for batch in loader:
                loss = model(batch.images, batch.labels)
                loss.backward()
                optimizer.step()
                optimizer.zero_grad()
                total += loss.detach()
            print(f"epoch {epoch}: loss {total / len(loader):.4f}")


if __name__ == "__main__":
    main()
