"""The user's own augmentation, and Albumentations as one."""

import pickle
import threading

import numpy as np
import pytest
import torch

from tests.helpers import assert_same, config, joined, one_epoch, write_dataset
from tests.plan.painted import names_of, painted_records, task_config
from tests.service.serving import assert_same_batches, local_batches
from yolo_data import DataError, DataWarning, Loader, from_records
from yolo_data.integrations.albumentations import hook_for


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    return write_dataset(tmp_path_factory.mktemp("data"), 14)


def mirrored(image, labels, rng):
    labels[:, 1] = 1 - labels[:, 1]
    return image[:, ::-1], labels


def noisy(image, labels, rng):
    return image ^ rng.integers(0, 8, image.shape, np.uint8), labels[rng.random(len(labels)) < 0.7]


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
@pytest.mark.parametrize("mode", ["train", "test"])
@pytest.mark.parametrize(
    "keys",
    [{}, {"model.input_channels": 1}, {"model.uint_io": False, "dataset.mean": 0.5}],
    ids=str,
)
def test_its_pixels_and_boxes_are_the_batch(data, device, mode, keys):
    cfg = config(48, {"model.precision": "single", **keys})
    plain, batch = (
        one_epoch(data, cfg, mode=mode),
        one_epoch(data, cfg, device, mode=mode, augment=mirrored),
    )
    torch.testing.assert_close(batch.images, plain.images.flip(3))
    plain.labels[..., 1] = (1 - plain.labels[..., 1]) * plain.mask()
    assert all(map(torch.equal, batch[1:], plain[1:]))
    assert batch.is_warped and (batch.first_class, batch.mean) == (plain.first_class, plain.mean)


def test_it_gets_real_samples_on_the_loaders_threads_with_classes_from_0(data):
    seen = []

    def spy(image, labels, rng):
        seen.append((image.copy(), labels.copy(), threading.current_thread().name))
        return image, labels

    for mode in ("test", "train"):
        seen.clear()
        batch = one_epoch(data, config(), mode=mode, augment=spy, num_workers=1)
        assert_same(batch, one_epoch(data, config(), mode=mode))
        for sample, (image, labels, thread) in enumerate(seen[:14]):
            assert np.array_equal(image, batch.images[sample].permute(1, 2, 0))
            assert np.array_equal(labels[:, 0], batch.classes()[sample, batch.mask()[sample]])
            assert thread.startswith("yolo_data") and image.flags.c_contiguous
        assert all((image != 114).any() for image, _, _ in seen)  # No filler.


def test_its_generator_follows_the_position_alone(data):
    expected = local_batches(data, config(), 2, augment=noisy, num_workers=1, batch_size=2)
    assert_same(one_epoch(data, config(), augment=noisy, batch_size=7), joined(expected), 14)
    second = one_epoch(data, config(), augment=noisy, batch_size=7, rank=1, world_size=2)
    assert torch.equal(second.images, joined(expected).images[7:14])
    noise = joined(expected).images ^ joined(local_batches(data, config(), 2, batch_size=2)).images
    assert len(noise.flatten(1).unique(dim=0)) == 28
    with Loader(data, config(), augment=noisy, device="cpu", batch_size=2) as loader:
        state = {**loader.state_dict(), "epoch": 1, "step": 3}
        loader.load_state_dict(state)
        assert_same_batches(pickle.loads(pickle.dumps(loader)), expected[10:])
    with Loader(data, config(), batch_size=2) as other, pytest.raises(DataError, match="augment"):
        other.load_state_dict(state)


def test_boxes_are_clipped_and_too_many_are_counted(data):
    rows = [
        [0, 0.9, 0.5, 0.4, 0.2],
        [1, 0.5, 0.5, 0.1, 0.1],
        [2, 0.5, 0.5, 0.5, 0.5],
        [3, 0.5, 0.5, 0, 1],
    ]
    cfg = config(keys={"dataset.max_bbox_per_scale": 2, "dataset.classes": ["0", "1", "2", "3"]})
    index = from_records(
        [{"image": data / "images/0000.png", "boxes": [], "classes": []}], list("0123")
    )
    with Loader(index, cfg, mode="test", augment=lambda image, *_: (image, rows)) as loader:
        with pytest.warns(DataWarning, match="lost its 1 smallest"):
            batch = joined(loader)
        assert loader.boxes_cut == 1
    np.testing.assert_allclose(batch.labels[0], [[0, 0.85, 0.5, 0.3, 0.2], rows[2]], atol=1e-6)


@pytest.mark.parametrize(
    ("hook", "message"),
    [
        (lambda image, labels, rng: 1 / 0, "raised ZeroDivisionError: division by zero"),
        (lambda image, labels: None, "raised TypeError"),
        (lambda image, labels, rng: image, "must return an image and labels"),
        (lambda image, labels, rng: (image[1:], labels), r"\(64, 64, 3\), not uint8 of shape \(63"),
        (lambda image, labels, rng: (image / 255, labels), "an array of uint8 .* not float64"),
        (lambda image, labels, rng: (None, labels), "an array of uint8 .* not NoneType"),
        (lambda image, labels, rng: (image, labels[:, 1:]), r"\(n, 5\) labels"),
        (lambda image, labels, rng: (image, None), r"\(n, 5\) labels"),
        (lambda image, labels, rng: (image, labels * [1, 64, 64, 64, 64]), "as fractions"),
        (lambda image, labels, rng: (image, labels * [1, 1, 1, 64, 1]), "as fractions"),
        (lambda image, labels, rng: (image, labels * np.nan), "returned the row"),
        (lambda image, labels, rng: (image, [[14, 0.5, 0.5, 0.1, 0.1]]), "a class from 0 to 13"),
    ],
)
def test_a_faulty_hook_names_the_image(data, hook, message):
    with pytest.raises(DataError, match=rf"0000\.png leads, augment .*{message}"):
        one_epoch(data, config(), mode="test", augment=hook, num_workers=1)


def test_with_other_tasks_it_may_change_only_pixels():
    records = painted_records(4)
    index, cfg = from_records(records, names_of(records)), task_config("segment", 64)
    plain = one_epoch(index, cfg)
    batch = one_epoch(index, cfg, augment=lambda image, labels, rng: (255 - image, labels))
    assert_same(batch, plain._replace(images=255 - plain.images))
    with pytest.raises(DataError, match="For segment, it may change only the pixels"):
        one_epoch(index, cfg, augment=mirrored)


def test_an_ipu_takes_it_and_a_remote_loader_refuses_it(data, poptorch):
    from yolo_data.ipu import IpuLoader
    from yolo_data.service import RemoteLoader

    cfg = config(keys={"ipuopts.device_iterations": 1, "ipuopts.gradient_accumulation": 1})
    with IpuLoader(data, cfg, augment=noisy, asynchronous=False) as loader:
        assert_same(joined(loader), one_epoch(data, cfg, augment=noisy))
    with pytest.raises(DataError, match="RemoteLoader cannot take augment"):
        RemoteLoader("grpc://127.0.0.1:1", augment=noisy)
    with pytest.raises(DataError, match="augment must be a function"):
        Loader(data, augment=True)


@pytest.mark.parametrize("form", ["step", "list", "compose", "with boxes"])
def test_albumentations_moves_pixels_and_boxes(data, form):
    library = pytest.importorskip("albumentations")
    step = library.HorizontalFlip(p=1)
    boxes = library.BboxParams("coco", label_fields=["category"])
    pipelines = {"list": [step], "compose": library.Compose([step])}
    pipelines["with boxes"] = library.Compose([step], bbox_params=boxes)
    batch = one_epoch(data, config(), augment=hook_for(pipelines.get(form, step)))
    for ours, theirs in zip(batch, one_epoch(data, config(), augment=mirrored)):
        torch.testing.assert_close(ours, theirs)


def test_albumentations_is_seeded_for_each_sample_and_keeps_its_filters(data):
    library = pytest.importorskip("albumentations")
    steps = [library.OneOf([library.Blur(), library.GaussNoise()], p=1), library.Affine(rotate=30)]
    hook = hook_for(library.Compose(steps, library.BboxParams("yolo", min_area=100)))
    batch = one_epoch(data, config(), augment=hook, num_workers=4)
    assert_same(
        batch, one_epoch(data, config(), augment=pickle.loads(pickle.dumps(hook)), num_workers=1)
    )
    assert batch.labels[batch.mask()][:, 3:].prod(1).min() * 64**2 >= 99.9
    records = painted_records(4)
    index, cfg = from_records(records, names_of(records)), task_config("pose", 64, fliplr=0)
    blurred, plain = (
        one_epoch(index, cfg, augment=hook_for(library.Blur(p=1))),
        one_epoch(index, cfg),
    )
    assert all(map(torch.equal, blurred[1:], plain[1:])) and not blurred.images.equal(plain.images)
    with pytest.raises(DataError, match="transforms of Albumentations"):
        hook_for(mirrored)


@pytest.mark.filterwarnings("ignore:Got processor for bboxes")
def test_albumentations_gets_the_boxes_only_if_a_step_or_a_filter_may_need_them(data):
    library = pytest.importorskip("albumentations")
    counts = []

    class Counting(library.ImageOnlyTransform):
        def get_params_dependent_on_data(self, params, data):
            counts.append(len(data["bboxes"]))
            return {}

        def apply(self, image, **_):
            return image

    steps = [library.OneOf([library.Blur(), library.GaussNoise()], p=1), library.ToGray()]
    without, with_boxes = (
        one_epoch(data, config(), augment=hook_for(each)) for each in (steps, [*steps, Counting(1)])
    )
    assert_same(without, with_boxes)
    assert sum(counts) >= without.mask().sum() > 0
    strict = library.Compose(steps, library.BboxParams("yolo", min_area=64**2 + 1))
    assert not one_epoch(data, config(), augment=hook_for(strict)).mask().any()


def test_a_box_that_is_moved_over_the_edge_is_clipped(data):
    rows = [[0, 1.05, 0.5, 0.3, 0.2], [1, -0.5, 0.5, 0.2, 0.2]]
    batch = one_epoch(data, config(), augment=lambda image, labels, rng: (image, rows))
    np.testing.assert_allclose(batch.labels[0, :2], [[1, 0.95, 0.5, 0.1, 0.2], [0] * 5], atol=1e-6)
