"""Hugging Face's DETR, Trainer and Accelerate on our batches."""

import numpy as np
import pytest
import torch

from tests.helpers import config, one_epoch, texture, write_dataset
from tests.service.serving import assert_same_batches, local_batches
from tests.training import tiny_detr
from yolo_data import Batch, Loader, from_records, open_index

STEPS = 5


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    return write_dataset(tmp_path_factory.mktemp("data"), 18)


def test_test_images_lie_in_the_corner_with_the_boxes_of_their_originals(data):
    index, batch = open_index(data), one_epoch(data, config(), mode="test")
    inputs = batch.to_transformers()
    assert len(inputs["labels"]) == len(inputs["pixel_values"]) == 18 < len(batch.indices)
    for i, (image, mask, labels) in enumerate(zip(*inputs.values())):
        wh = index.image_wh[i]
        w, h = np.round(wh * 64 / wh.max()).astype(int)
        x, y = (64 - w) // 2, (64 - h) // 2
        assert mask[:h, :w].all() and mask.sum() == w * h and not image[:, mask == 0].any()
        assert torch.equal(
            (image[:, :h, :w] * 255).round(), batch.images[i, :, y : y + h, x : x + w].float()
        )
        np.testing.assert_allclose(labels["boxes"], index.boxes(i)[:, 1:], atol=1e-5)
        assert labels["class_labels"].tolist() == index.boxes(i)[:, 0].tolist()
        assert labels["orig_size"].tolist() == wh[::-1].tolist() and labels["image_id"] == i


@pytest.mark.parametrize(
    ("model_type", "prefix", "is_padded"),
    [("rt_detr", "RTDetr", True), ("yolos", "Yolos", True), ("detr", "Detr", False)],
)
def test_letterboxed_boxes_are_those_of_the_processor(tmp_path, model_type, prefix, is_padded):
    """DETR's weights predict fractions of what the mask shows, so its processor does not pad."""
    processor = getattr(pytest.importorskip("transformers"), f"{prefix}ImageProcessor")(
        size={"max_height": 64, "max_width": 64},
        do_pad=is_padded,
        pad_size={"height": 64, "width": 64},
    )
    image = texture(128, 64)
    index = from_records([{"image": image, "boxes": [[20, 10, 60, 40]], "classes": [0]}], ["a"])
    ours = one_epoch(index, config(), mode="test").to_transformers(model_type)
    objects = [{"bbox": [20, 10, 40, 30], "category_id": 0, "area": 1200}]
    theirs = processor(image, {"image_id": 0, "annotations": objects}, return_tensors="pt")
    torch.testing.assert_close(ours["labels"][0]["boxes"], theirs["labels"][0]["boxes"])
    assert ours["labels"][0]["size"].tolist() == theirs["labels"][0]["size"].tolist()
    assert not is_padded or torch.equal(ours["pixel_mask"], theirs["pixel_mask"])


def test_a_training_sample_stays_whole_and_keeps_its_normalisation(data):
    batch = one_epoch(data, config(keys={"model.uint_io": False, "dataset.mean": [0.5]}))
    inputs = batch.to_transformers()
    assert torch.equal(inputs["pixel_values"], batch.images) and inputs["pixel_mask"].all()
    boxes, classes = (
        torch.cat([each[key] for each in inputs["labels"]]) for key in ("boxes", "class_labels")
    )
    torch.testing.assert_close(boxes, batch.labels[batch.mask()][:, 1:])
    assert torch.equal(classes, batch.classes()[batch.mask()])


def test_accelerate_skips_batches_without_making_them(data):
    accelerate = pytest.importorskip("accelerate")
    made = []
    expected, accelerator = local_batches(data, config(), 3), accelerate.Accelerator(cpu=True)
    with Loader(data, config(), device="cpu", transform=lambda b: made.append(b) or b) as loader:
        assert accelerator.prepare(loader) is loader and len(loader.dataset) == 18
        loader.set_epoch(1)
        remaining = accelerator.skip_first_batches(loader, 3)
        assert len(remaining) == 2
        assert_same_batches([*remaining, *loader], expected[STEPS + 3 :])
    assert len(made) == 2 + STEPS


@pytest.mark.parametrize("skipped", [0, 7])
def test_a_loaded_state_counts_for_more_than_the_skipped_batches(data, skipped):
    accelerate = pytest.importorskip("accelerate")
    state = {**Loader(data, config(), batch_size=2).state_dict(), "step": 7}
    with Loader(data, config(), device="cpu", batch_size=3) as loader:
        loader.load_state_dict(state)
        expected = list(loader)
        loader.load_state_dict(state)
        assert_same_batches(accelerate.skip_first_batches(loader, skipped), expected)
        assert len(expected) == 2 and loader.epoch == 1


def test_accelerate_saves_and_restores_the_position(data, tmp_path):
    accelerator = pytest.importorskip("accelerate").Accelerator(cpu=True)
    with Loader(data, config(), device="cpu") as loader:
        accelerator.register_for_checkpointing(loader)
        batches = [
            accelerator.save_state(tmp_path / str(step)) and b for step, b in enumerate(loader)
        ]
        accelerator.load_state(tmp_path / "1")
        assert_same_batches(loader, batches[2:])


@pytest.mark.slow
@pytest.mark.parametrize("accumulation", [1, 2])
def test_the_trainer_resumes_in_mid_epoch_to_the_same_weights(data, tmp_path, accumulation):
    pytest.importorskip("accelerate"), pytest.importorskip("scipy")
    library = pytest.importorskip("transformers")

    def train(checkpoint=None):
        seen = []

        class Trainer(library.Trainer):
            def get_train_dataloader(self):
                return Loader(data, config(), device="cpu", transform=Batch.to_transformers)

            def training_step(self, model, inputs, *others):
                seen.append(inputs["pixel_values"])
                return super().training_step(model, inputs, *others)

        options = {"use_cpu": True, "report_to": [], "disable_tqdm": True, "save_steps": 1}
        arguments = library.TrainingArguments(
            tmp_path, num_train_epochs=3, gradient_accumulation_steps=accumulation, **options
        )
        # Its Trainer does not find the backbone's weights in a checkpoint of a DETR.
        model = library.DetrForObjectDetection.from_pretrained(checkpoint or tmp_path / "start")
        trainer = Trainer(model, arguments)
        assert trainer.train(checkpoint).training_loss > 0
        return seen, trainer.model.state_dict()

    tiny_detr(library).save_pretrained(tmp_path / "start")
    unbroken, weights = train()
    expected = [batch.images / 255 for batch in local_batches(data, config(), 3)]
    torch.testing.assert_close(unbroken, expected)
    resumed, same_weights = train(str(tmp_path / f"checkpoint-{7 if accumulation == 1 else 4}"))
    torch.testing.assert_close(resumed, unbroken[STEPS + 2 :], rtol=0, atol=0)
    torch.testing.assert_close(same_weights, weights)
