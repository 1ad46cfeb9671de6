"""What the tests of training share: the examples, and a detector that is quick to train."""

import importlib.util
import socket

import torch

from tests.helpers import ROOT, finish, python


def example(name):
    """Import a script from examples/."""
    spec = importlib.util.spec_from_file_location(name, ROOT / "examples" / f"{name}.py")
    module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module


def tiny_detector(class_count, image_size):
    """Return torchvision's Faster R-CNN with few weights. It samples its proposals at random."""
    from torchvision.models.detection import faster_rcnn, rpn

    backbone = torch.nn.Sequential(torch.nn.Conv2d(3, 8, 8, 8), torch.nn.BatchNorm2d(8))
    backbone.out_channels = 8
    return faster_rcnn.FasterRCNN(
        backbone,
        min_size=image_size,
        max_size=image_size,
        rpn_anchor_generator=rpn.AnchorGenerator(((8, 24),), ((1.0,),)),
        rpn_batch_size_per_image=16,
        box_batch_size_per_image=8,
        box_head=faster_rcnn.TwoMLPHead(8 * 7 * 7, 16),
        box_predictor=faster_rcnn.FastRCNNPredictor(16, class_count + 1),
    )


def torchrun(*arguments, processes=2):
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        address = ["--master_addr", "127.0.0.1", "--master_port", probe.getsockname()[1]]
    launcher = ["-m", "torch.distributed.run", "--nproc_per_node", processes, *address]
    return finish(python(*launcher, *arguments))


def tiny_detr(library):
    torch.manual_seed(0)
    backbone = library.ResNetConfig(
        embedding_size=8, hidden_sizes=[8] * 4, depths=[1] * 4, out_features=["stage4"]
    )
    sizes = {
        f"{part}_{name}": size
        for part in ("encoder", "decoder")
        for name, size in (("layers", 1), ("ffn_dim", 16), ("attention_heads", 2))
    }
    settings = library.DetrConfig(
        backbone_config=backbone, d_model=16, num_queries=20, num_labels=18, **sizes
    )
    return library.DetrForObjectDetection(settings)
