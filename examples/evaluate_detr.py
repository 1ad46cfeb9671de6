"""Score DETR on our test-mode batches, and again behind its own preprocessing.

    pip install 'yolo_data[eval]' transformers timm
    python examples/evaluate_detr.py path/to/coco

The dataset is in COCO's format, with COCO's classes. The second score comes from pycocotools and
the annotation file alone, so a box that we letterbox or map back wrongly would part the two. The
script exits with 1 if they differ by more than 0.02, or if the true boxes do not score 1.
"""

import argparse
import contextlib
import io
import os
import sys

import torch
from PIL import Image
from pycocotools.coco import COCO
from pycocotools.cocoeval import COCOeval
from tqdm import tqdm
from transformers import AutoImageProcessor, DetrForObjectDetection

from yolo_data import Loader
from yolo_data.detect import Detections, Evaluator

MODEL = "facebook/detr-resnet-50"
TOLERANCE = 0.02


def true_boxes_of(batch):
    rows = [batch.corners(), torch.ones_like(batch.labels[..., :1]), batch.classes()[..., None]]
    return Detections(torch.cat(rows, -1), batch.mask().sum(1))


def reference_map(model, processor, annotation_file, paths, size):
    """Score the model without any of yolo_data. DETR's labels are COCO's category ids."""
    with contextlib.redirect_stdout(io.StringIO()):
        truth = COCO(annotation_file)
    id_of_name = {os.path.basename(image["file_name"]): key for key, image in truth.imgs.items()}
    results = []
    for path in tqdm(paths, "Its own preprocessing", disable=None):
        image = Image.open(path).convert("RGB")
        inputs = processor(image, size={"max_height": size, "max_width": size}, return_tensors="pt")
        outputs = model(**inputs.to(model.device))
        (found,) = processor.post_process_object_detection(outputs, 0.0, [image.size[::-1]])
        image_id = id_of_name[os.path.basename(path)]
        columns = (found[key].tolist() for key in ("boxes", "scores", "labels"))
        for (x0, y0, x1, y1), score, label in zip(*columns):
            box = {"bbox": [x0, y0, x1 - x0, y1 - y0], "score": score}
            results.append({"image_id": image_id, "category_id": label, **box})
    with contextlib.redirect_stdout(io.StringIO()):
        evaluation = COCOeval(truth, truth.loadRes(results), "bbox")
        evaluation.params.imgIds = [id_of_name[os.path.basename(path)] for path in paths]
        evaluation.evaluate()
        evaluation.accumulate()
        evaluation.summarize()
    return evaluation.stats[0]


@torch.no_grad()
def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("data", help="a COCO dataset's folder or annotation file")
    parser.add_argument("--image-size", type=int, default=640, help="the long side; default: 640")
    arguments = parser.parse_args()

    processor = AutoImageProcessor.from_pretrained(MODEL)
    model = DetrForObjectDetection.from_pretrained(MODEL).eval()
    cfg = {
        "model.image_size": arguments.image_size,
        "model.uint_io": False,
        "model.precision": "single",
        "dataset.mean": list(processor.image_mean),
        "dataset.std": list(processor.image_std),
    }
    ours = Evaluator(arguments.data, cfg, names=model.config.id2label)
    perfect = Evaluator(arguments.data, cfg)
    if not ours.origin.lower().endswith(".json"):
        parser.error("the comparison needs a COCO annotation file")
    with Loader(arguments.data, cfg, mode="test", batch_size=8) as loader:
        model.to(loader.device)
        for batch in tqdm(loader, "Our batches", disable=None):
            inputs = batch.to_transformers()
            ours.add(batch, model(inputs["pixel_values"], inputs["pixel_mask"]))
            perfect.add(batch, true_boxes_of(batch))
    paths = [loader.index.path(number) for number in range(len(loader.index))]
    reference = reference_map(model, processor, ours.origin, paths, arguments.image_size)

    our_map, perfect_map = ours.coco_scores().map, perfect.coco_scores().map
    print(f"mAP on {len(paths)} images, at a long side of {arguments.image_size} px")
    print(f"  DETR on our batches:            {our_map:.4f}")
    print(f"  DETR on its own preprocessing:  {reference:.4f}")
    print(f"  The true boxes as detections:   {perfect_map:.4f}")
    return int(abs(our_map - reference) > TOLERANCE or round(perfect_map, 4) != 1)


if __name__ == "__main__":
    sys.exit(main())
