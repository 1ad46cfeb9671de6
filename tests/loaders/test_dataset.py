"""Graphcore's contract for Dataset."""

import functools
import http.server
import pickle
import random
import threading

import numpy as np
import pytest
import torch
from PIL import Image
from torch.utils.data import DataLoader, default_collate

from tests.helpers import config, one_epoch, texture, write, write_dataset
from tests.plan.painted import KEEP_ALL, paint_and_boxes, write_painted
from yolo_data import DataError, Dataset, DataWarning, from_records
from yolo_data.batch import Batch
from yolo_data.pixels import ram_cache
from yolo_data.pixels.decoder import HostDecoder
from yolo_data.plan import Samples

NAMES = ["10", "2", "0a", "000007"]


@pytest.fixture
def root(tmp_path):
    """Graphcore's layout, under a root whose name would mislead a plain replacement."""
    coco = tmp_path / "my_images" / "coco"
    for number, name in enumerate(NAMES):
        write(coco / f"images/all/{name}.png", texture(50 + number, 30, number))
        if name != "000007":
            write(coco / f"labels/all/{name}.txt", f"{number} 0.5 0.5 0.4 0.2\n\n")
    for file, names in (("train2017.txt", NAMES), ("val2017.txt", NAMES[:2])):
        write(coco / file, "".join(f"./images/all/{name}.png\n" for name in names))
    return coco.parent


def test_members_are_as_graphcores_programs_read_them(root):
    cfg = config()
    dataset = Dataset(path=f"{root}/", cfg=cfg, mode="train")
    order = ["000007", "0a", "10", "2"]
    assert dataset.images_path == [f"{root}/coco/images/all/{name}.png" for name in order]
    assert dataset.labels_path == [f"{root}/coco/labels/all/{name}.txt" for name in order]
    assert dataset.images_id == [7, "0a", 10, 2] and dataset.images_id[torch.tensor(2)] == 10
    assert dataset.images_shapes == [[53, 30], [52, 30], [50, 30], [51, 30]]
    assert [rows[:, 0].tolist() for rows in dataset.labels] == [[], [3], [1], [2]]
    assert {(rows.dtype.name, rows.shape[1]) for rows in dataset.labels} == {("float32", 5)}
    assert (dataset.cfg, dataset.dataset, dataset.img_data) == (cfg, cfg.dataset.train, None)
    assert np.array_equal(dataset.get_image(torch.tensor(2)), texture(50, 30, 0))
    described = (dataset.images_path, dataset.images_shapes, dataset.images_id)
    assert dataset.get_image_names_shapes(f"{root}/coco/train2017.txt") == described
    with pytest.warns(DataWarning, match="gone.png"):
        assert dataset.verify_images([root / "gone.png", *dataset.images_path]) == described


def test_the_list_file_comes_before_a_manifest_and_the_root_may_be_relative(root, monkeypatch):
    write(root / "coco/data.yaml", "train: images\nval: images\nnames: [a, b, c]")
    monkeypatch.chdir(root.parent)
    dataset = Dataset("my_images", config(), "test")
    assert dataset.images_id == [10, 2]
    assert [rows[0, 0] for rows in dataset.labels] == [0, 1]


@pytest.mark.parametrize("keys", [{}, {"model.input_channels": 1, "model.image_width": 90}])
def test_items_without_augmentation_are_the_loaders(tmp_path, keys):
    data, cfg = write_dataset(tmp_path, 8), config(keys=keys)
    items = next(iter(DataLoader(Dataset(data, cfg, "test"), batch_size=8)))
    for actual, expected in zip(items, one_epoch(data, cfg, mode="test")):
        assert actual.dtype == expected.dtype and torch.equal(actual, expected)


@pytest.mark.parametrize("mosaic", [True, False])
def test_augmented_boxes_lie_on_their_paint(tmp_path, mosaic):
    cfg = config(97, {"dataset.mosaic": mosaic, "dataset.color": False}, flipud=0.5, **KEEP_ALL)
    torch.manual_seed(0)
    dataset, checked = Dataset(write_painted(tmp_path, 12, (70, 200)), cfg, "train"), 0
    for number in range(60):
        batch = Batch.of(*(part[None] for part in dataset[number % 3]), mode="train", cfg=cfg)
        if batch.classes()[batch.mask()].bincount(minlength=1).max() <= 1:  # No image came twice.
            pairs = [(hull, box) for hull, box in paint_and_boxes(batch) if hull is not None]
            assert all(np.abs(hull - box).max() <= 1 for hull, box in pairs)
            checked += len(pairs)
    assert checked > 30


@pytest.mark.parametrize(
    ("keys", "half", "dtype"),
    [
        ({}, None, torch.float16),
        ({"model.precision": "single"}, None, torch.float32),
        ({"model.precision": "single"}, True, torch.float16),
        ({}, False, torch.float32),
        ({"model.ipu": False}, True, torch.float32),
    ],
)
def test_floats_follow_ipu_then_half_then_precision(root, keys, half, dtype):
    cfg = config(keys={"model.uint_io": False, **keys})
    if half is not None:
        cfg.model.half = half
    cfg.freeze()
    levels = Dataset(root, config(), "test")[0][0]
    torch.testing.assert_close(Dataset(root, cfg, "test")[0][0], (levels / 255).to(dtype))


def test_each_call_and_rank_draws_afresh_and_torchs_seed_repeats_a_run(root, monkeypatch):
    def run(seed):
        torch.manual_seed(seed)
        dataset = Dataset(root, config(), "train")
        return [dataset[1][0].numpy().tobytes() for _ in range(3)]

    states = (random.getstate(), np.random.get_state()[1].tolist())
    first = run(1)
    assert run(1) == first
    assert (random.getstate(), np.random.get_state()[1].tolist()) == states
    images = first + run(2)
    monkeypatch.setenv("OMPI_COMM_WORLD_RANK", "1")
    images += run(1)
    monkeypatch.setenv("RANK", "1")
    monkeypatch.setenv("WORLD_SIZE", "2")
    assert len({*images, *run(1)}) == 12


@pytest.mark.slow
@pytest.mark.parametrize(("method", "is_persistent"), [("fork", False), ("spawn", True)])
def test_workers_and_epochs_draw_apart(root, method, is_persistent):
    dataset = Dataset(root, config(), "train")
    dataset[0]
    loader = DataLoader(
        dataset,
        sampler=[1] * 4,
        num_workers=2,
        multiprocessing_context=method,
        persistent_workers=is_persistent,
    )
    assert len({images.numpy().tobytes() for _ in range(2) for images, *_ in loader}) == 8


@pytest.mark.slow
@pytest.mark.parametrize(
    ("kind", "method"), [("auto", "fork"), ("ram", "spawn"), ("disk", "fork"), ("device", "fork")]
)
def test_what_workers_decode_serves_later_epochs_and_changes_no_item(root, kind, method):
    def epoch(dataset, **options):
        torch.manual_seed(0)
        return default_collate(list(DataLoader(dataset, **options)))

    expected = epoch(Dataset(root, config(), "train"))
    dataset = Dataset(root, config(cache_data=kind), "train")
    copy = pickle.loads(pickle.dumps(dataset))
    epoch(dataset, num_workers=1, multiprocessing_context=method, sampler=[*range(4)] * 4)
    for file in root.glob("coco/images/all/*.png"):
        file.unlink()
    for each in (dataset, copy):
        torch.testing.assert_close(epoch(each), expected, rtol=0, atol=0)


def test_memory_that_workers_cannot_share_is_not_used(root, monkeypatch):
    def refuse(*_):
        raise OSError

    monkeypatch.setattr(ram_cache, "new_segment", refuse)
    with pytest.warns(DataWarning, match="workers cannot share memory"):
        Dataset(root, config(cache_data="ram"), "train")
    dataset = Dataset(root, config(keys={"dataset.test.cache_data": "auto"}), "test")
    dataset[0]
    write(root / "coco/images/all/10.png", "broken")
    with pytest.raises(DataError, match=r"10\.png"):
        dataset[0]


def test_a_cache_that_cannot_be_had_costs_only_a_warning(root):
    file = write(root / "lone.png", texture(40, 30))
    record = {"image": file, "size": (40, 30), "boxes": [[5, 5, 30, 20]], "classes": [0]}
    with pytest.warns(DataWarning, match="caches no images.*Leave out 'size'"):
        dataset = Dataset(from_records([record], ["a"]), config(cache_data="disk"), "train")
    assert dataset[0][2].tolist() == [40, 30]


def test_an_item_is_never_overwritten_and_survives_a_change_of_config(root):
    cfg = config()
    dataset = pickle.loads(pickle.dumps(Dataset(root, cfg, "train")))
    cfg.model.image_size = 32
    image, _, size, index = dataset[-1]
    before = image.clone()
    assert len(list(dataset)) == 4
    assert torch.equal(image, before) and image.shape == (3, 64, 64)
    assert (size.tolist(), index.shape, index.item()) == ([51, 30], (), 3)


def test_test_inference_repeats_a_generated_image(cache):
    dataset = Dataset(None, config(), "test_inference")
    assert len(dataset) == len(dataset.images_id) == 10_000
    assert (dataset.labels.shape, dataset.labels.dtype) == ((10_000, 1, 5), np.float64)
    assert (dataset.images_shapes == dataset.img_data.size).all()
    first, last = dataset[0], pickle.loads(pickle.dumps(dataset))[9_999]
    assert torch.equal(first[0], last[0]) and first[0].float().std() > 10 and last[3] == 9_999
    assert not list(cache.iterdir())


def test_test_inference_takes_a_file_or_a_url(tmp_path):
    picture, exif = Image.fromarray(texture(64, 40)), Image.Exif()
    exif[274] = 6
    picture.save(tmp_path / "turned.png", exif=exif)
    handler = functools.partial(http.server.SimpleHTTPRequestHandler, directory=str(tmp_path))
    with http.server.HTTPServer(("127.0.0.1", 0), handler) as server:
        threading.Thread(target=server.handle_request).start()
        for source in (
            f"http://127.0.0.1:{server.server_port}/turned.png",
            tmp_path / "turned.png",
        ):
            dataset = Dataset(None, config(keys={"dataset.test.image": source}), "test_inference")
            upright = np.rot90(picture, -1)
            assert np.array_equal(dataset.get_image(5), upright)
            assert np.array_equal(dataset[5][0].permute(1, 2, 0)[:, 12:52], upright)
    with pytest.raises(DataError, match=r"dataset\.test\.image, nowhere\.jpg"):
        Dataset(None, config(keys={"dataset.test.image": "nowhere.jpg"}), "test_inference")


def test_too_many_boxes_and_a_broken_image_are_reported(root):
    write(root / "coco/labels/all/10.txt", "0 .5 .5 .1 .1\n1 .5 .5 .9 .9")
    dataset = Dataset(root, config(keys={"dataset.max_bbox_per_scale": 1}), "test")
    with pytest.warns(DataWarning, match="max_bbox_per_scale"):
        assert dataset[0][1][:, 0].tolist() == [1]
    file = root / "coco/images/all/2.png"
    write(file, file.read_bytes()[:200])
    with pytest.raises(DataError, match=r"2\.png.*1 of 2 images"):
        dataset[1]
    with pytest.raises(DataError, match=r"2\.png"):
        dataset.get_image(1)


def test_bad_arguments_and_idle_keys_are_named(root):
    with pytest.raises(DataError, match="not 'eval'"):
        Dataset(root, config(), "eval")
    with pytest.raises(DataError, match="None"):
        Dataset(None, config(), "test")
    for key, value in (("close_mosaic", 2), ("balance_classes", True)):
        with pytest.raises(DataError, match=f"cannot obey dataset.train.{key}"):
            Dataset(root, config(keys={"training.epochs": 5}, **{key: value}), "train")
    with pytest.warns(DataWarning, match="data_aug"):
        Dataset(root, config(data_aug=False), "train")


@pytest.mark.parametrize("warp", [{}, {"degrees": 180, "shear": 20, "perspective": 0.01}])
def test_cells_out_of_view_are_not_decoded_and_not_missed(tmp_path, monkeypatch, warp):
    data, cfg = write_dataset(tmp_path, 30), config(translate=0.5, mixup=0.5, **warp, **KEEP_ALL)
    reads, read = [], HostDecoder.read
    monkeypatch.setattr(HostDecoder, "read", lambda self, i: reads.append(i) or read(self, i))
    torch.manual_seed(0)
    sparing = default_collate(list(Dataset(data, cfg, "train")))
    sparing_reads = len(reads)
    monkeypatch.setattr(Samples, "is_out_of_view", lambda *arguments: False)
    assert all(map(torch.equal, sparing, default_collate(list(Dataset(data, cfg, "train")))))
    assert sparing_reads < 0.95 * (len(reads) - sparing_reads)


def test_what_is_left_out_is_said_and_a_wrong_list_or_class_is_refused(root, capsys):
    write(root / "coco/images/all/2.png", "not a picture")
    assert len(Dataset(root, config(), "train")) == 3
    assert "2.png" in capsys.readouterr().err
    for path in (root, root / "coco"):
        assert len(Dataset(path, config(file="val2017.txt"), "train")) == 1
        with pytest.raises(DataError, match=r"dataset\.train\.file is 'smal\.txt'"):
            Dataset(path, config(file="smal.txt"), "train")
    with pytest.raises(DataError, match=r"0a\.png have class 2.*model\.n_classes"):
        Dataset(root, config(keys={"model.n_classes": 2}), "train")


def test_workers_that_are_given_one_seed_still_draw_apart(root):
    dataset = Dataset(root, config(), "train")
    options = {"multiprocessing_context": "fork", "worker_init_fn": lambda _: torch.manual_seed(0)}
    loader = DataLoader(dataset, sampler=[1] * 4, num_workers=2, **options)
    assert len({images.numpy().tobytes() for images, *_ in loader}) == 4


@pytest.mark.slow
@pytest.mark.parametrize("workers", [0, 1])
def test_torchs_seed_repeats_a_run_in_poptorchs_process(root, poptorch, workers):
    def images(seed):
        torch.manual_seed(seed)
        dataset, mode = Dataset(root, config(), "train"), poptorch.DataLoaderMode.Async
        loader = poptorch.DataLoader(poptorch.Options(), dataset, 2, num_workers=workers, mode=mode)
        first = next(iter(loader))[0].clone()
        loader.terminate()
        return first

    first = images(1)
    assert torch.equal(images(1), first) and not torch.equal(images(2), first)


def test_the_apps_own_keys_are_ignored_and_a_slip_in_ours_is_not(root):
    cfg = config()
    cfg.dataset.train.my_key = 1
    with pytest.raises(DataError, match="Unknown config key"):
        Dataset(root, cfg, "train")
    del cfg["multimodal"]
    assert Dataset(root, cfg, "train")[0][0].shape == (3, 64, 64)
