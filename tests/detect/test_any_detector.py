"""The evaluator takes each library's own output, and only the batches of its own split."""

from importlib import import_module
from types import SimpleNamespace

import numpy as np
import pytest
import torch

from tests.helpers import config, write, write_dataset
from tests.plan.painted import painted_records, task_config, write_coco
from tests.service.serving import local_batches
from tests.training import tiny_detector
from yolo_data import DataError, DataWarning
from yolo_data.batch.adapters import QUERY_MODELS
from yolo_data.detect import Evaluator

pytest.importorskip("pycocotools")
COUNT = 6
BORROWED = {  # These models have no processor of their own.
    **dict.fromkeys(["d_fine", "deimv2", "rt_detr_v2"], "RTDetr"),
    "dab-detr": "ConditionalDetr",
    "lw_detr": "DeformableDetr",
    "table-transformer": "Detr",
}


class DetrObjectDetectionOutput(dict):
    pass


class RfDetrObjectDetectionOutput(dict):
    pass


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    return write_dataset(tmp_path_factory.mktemp("data"), COUNT)


def score(data, detect, cfg=None, names=None, kind="bbox", **options):
    evaluator = Evaluator(data, cfg or config(), names=names)
    for batch in local_batches(data, cfg or config(), mode="test"):
        evaluator.add(batch, detect(batch), **options)
    return round(evaluator.coco_scores(kind).map, 6)


def as_torchvision(batch):
    return batch.to_torchvision()[1]


def as_rows(batch):
    return [
        torch.column_stack([own["boxes"], torch.ones(len(own["boxes"])), own["labels"] - 1])
        for own in as_torchvision(batch)
    ]


def as_queries(batch, spare=1, model_type="detr"):
    """Return the raw output of a perfect DETR, or without a spare class, of a perfect RF-DETR."""
    labels = batch.to_transformers(model_type)["labels"]
    logits = torch.full((len(labels), 9, COUNT + spare), -9.0)
    boxes = torch.full((len(labels), 9, 4), 0.001)  # An unused query matches no object.
    logits[..., COUNT:] = 0
    for place, own in enumerate(labels):
        queries = torch.arange(len(own["boxes"]))
        logits[place, queries, own["class_labels"]], boxes[place, queries] = 9, own["boxes"]
    output = DetrObjectDetectionOutput if spare else RfDetrObjectDetectionOutput
    return output(logits=logits, pred_boxes=boxes)


@pytest.mark.parametrize("fit", ["letterbox", "stretch"])
@pytest.mark.parametrize(
    "detect", [as_torchvision, as_rows, as_queries, lambda b: as_queries(b, 0)]
)
def test_the_true_boxes_score_1_in_every_form(data, detect, fit):
    assert score(data, detect, config(keys={"dataset.fit": fit})) == 1


def test_names_may_be_torchvisions_list_or_a_mapping(data):
    names = list(map(str, range(COUNT)))
    assert score(data, as_torchvision, names=["__background__", *names]) == 1
    assert score(data, as_torchvision, names=dict(enumerate(names, 1))) == 1
    assert score(data, as_queries, names=dict(enumerate(names))) == 1
    assert score(data, as_queries, names=dict(enumerate(names[::-1]))) == 0


def named_dataset(folder, names):
    write(write_dataset(folder, 2) / "data.yaml", f"val: images\nnames: {names}")
    return folder


@pytest.mark.parametrize("first", ["background tree", "background"])
def test_a_class_may_be_named_like_the_background(tmp_path, first):
    names = [first, "pear"]
    data = named_dataset(tmp_path, names)
    for given in (None, names, ["background", *names], dict(enumerate(names, 1))):
        assert score(data, as_torchvision, names=given) == 1
    with pytest.raises(DataError, match="may be a class or torchvision's background"):
        score(data, as_torchvision, names=["background noise", *names])


def test_ultralytics_results_are_matched_by_the_names_that_they_carry(tmp_path):
    def results(names, classes):
        def result(rows):
            rows[:, 5] = torch.tensor(classes)[rows[:, 5].long()]
            parts = {"boxes": SimpleNamespace(data=rows), "masks": None, "keypoints": None}
            return SimpleNamespace(orig_shape=(64, 64), names=dict(enumerate(names)), **parts)

        return lambda batch: list(map(result, as_rows(batch)))

    data = named_dataset(tmp_path, ["cat", "dog"])
    assert score(data, results(["bird", "Dog", "cat"], [2.0, 1.0])) == 1
    assert score(data, results(["dog", "cat"], [0.0, 1.0])) == 0
    assert score(data, results(["class0", "class1"], [0.0, 1.0])) == 1
    assert score(data, results(["chien", "chat"], [1.0, 0.0]), names=["dog", "cat"]) == 1
    with pytest.raises(DataError, match="none of the dataset's classes"):
        score(data, results(["chien", "chat"], [1.0, 0.0]))


@pytest.mark.parametrize("model_type", ["deimv2", "rt_detr", "yolos", "detr"])
def test_boxes_in_a_letterbox_are_read_as_the_model_means_them(data, model_type):
    spare = int(model_type in ("yolos", "detr"))
    assert score(data, lambda b: dict(as_queries(b, spare, model_type)), source=model_type) == 1
    other = "detr" if model_type != "detr" else "yolos"
    assert score(data, lambda b: dict(as_queries(b, spare, other)), source=model_type) < 0.9


@pytest.mark.parametrize("model_type", QUERY_MODELS)
def test_raw_outputs_are_read_as_each_models_processor_reads_them(data, model_type):
    library, model = pytest.importorskip("transformers"), QUERY_MODELS[model_type]
    if not hasattr(library.models, model_type.replace("-", "_")):
        pytest.skip("This release of transformers lacks the model.")
    processor = getattr(library, f"{BORROWED.get(model_type, model.prefix)}ImageProcessor")()
    module = import_module(
        "transformers.models.{0}.modeling_{0}".format(model_type.replace("-", "_"))
    )
    batch, generator = local_batches(data, config(), mode="test")[0], torch.manual_seed(0)
    logits = torch.randn(4, 100, COUNT + model.has_softmax, generator=generator)
    boxes = torch.rand(4, 100, 4, generator=generator) / 2
    output = getattr(module, f"{model.prefix}ObjectDetectionOutput")(
        logits=logits, pred_boxes=boxes
    )
    sizes = torch.stack([own["orig_size"] for own in batch.to_transformers(model_type)["labels"]])
    raw, processed = Evaluator(data, config()), Evaluator(data, config())
    raw.add(batch, output)
    processed.add(
        batch, processor.post_process_object_detection(output, 0, sizes), source="transformers"
    )
    for ours, theirs in zip(raw.detections().values(), processed.detections().values()):
        assert len(theirs) == 100
        np.testing.assert_allclose(ours[:100, 4:], theirs[:, 4:], atol=1e-6)
        # The size of an original with its border is rounded.
        np.testing.assert_allclose(
            ours[:100, :4], theirs[:, :4], atol=0.01 if model.obeys_mask else 0.5
        )


def test_hugging_faces_processed_output_needs_its_source(data):
    library = pytest.importorskip("transformers")
    processor = library.DetrImageProcessor()

    def detect(batch):
        output = library.models.detr.modeling_detr.DetrObjectDetectionOutput(**as_queries(batch))
        sizes = [own["orig_size"].tolist() for own in batch.to_transformers()["labels"]]
        return processor.post_process_object_detection(output, 0.5, sizes)

    assert score(data, detect, source="transformers") == 1
    with pytest.raises(DataError, match="source='transformers'"):
        score(data, detect)


def test_a_real_torchvision_detector_is_read(data):
    model, evaluator = tiny_detector(COUNT, 64).eval(), Evaluator(data, config())
    batch = local_batches(data, config(), mode="test")[-1]
    outputs = model(batch.to_torchvision()[0])
    evaluator.add(batch, outputs)
    for rows, own in zip(evaluator.detections().values(), outputs):
        assert len(rows) and rows[:, 5].tolist() == (own["labels"] - 1).tolist()


@pytest.mark.parametrize(("task", "kind"), [("segment", "segm"), ("pose", "keypoints")])
def test_masks_and_keypoints_come_along(tmp_path, task, kind):
    data = write_coco(tmp_path, painted_records(3, ["blob"]))
    assert score(data, as_torchvision, task_config(task), kind=kind) == 1


@pytest.mark.parametrize(
    ("detect", "message"),
    [
        (lambda batch: torch.zeros(4, 84, 100), r"non-maximum suppression.* \[84, 100\]"),
        (lambda batch: None, "not NoneType"),
        (lambda batch: as_rows(batch)[:3], "for 3 images, and the batch has 4"),
        (lambda batch: as_queries(batch, 5), "11 logits, of which .* for 6 classes"),
        (lambda batch: dict(as_queries(batch)), "not known which model gave this dict"),
        (lambda batch: RfDetrObjectDetectionOutput(as_queries(batch)), "7 logits for 6"),
        (lambda batch: DetrObjectDetectionOutput(as_queries(batch, 0)), "6 logits, of which"),
    ],
)
def test_what_cannot_be_read_is_named(data, detect, message):
    with pytest.raises(DataError, match=message):
        score(data, detect)


def test_another_split_with_the_same_sizes_is_refused(data, tmp_path):
    other = write_dataset(tmp_path, COUNT)
    write(other / "labels/0001.txt", "1 0.1 0.1 0.1 0.1")
    batch = local_batches(other, config(), mode="test")[0]
    with pytest.raises(DataError, match=r"not those of .*0001\.png"):
        Evaluator(data, config()).add(batch, as_rows(batch))


def test_classes_from_1_are_not_scored_in_silence(tmp_path):
    write(write_dataset(tmp_path, 2) / "data.yaml", "val: images\nnames: [cat, dog]")
    with pytest.warns(DataWarning, match="beyond the dataset's 2"):
        score(tmp_path, lambda batch: [rows + torch.eye(6)[5] for rows in as_rows(batch)])
