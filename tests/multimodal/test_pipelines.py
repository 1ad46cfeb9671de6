"""Whole pipelines: in the loader, in workers, on the way to an IPU, and in the benchmark."""

import itertools
import json
import multiprocessing
import pickle
import re
import sys
from functools import partial

import pytest
import torch
from torch.utils.data import DataLoader

from tests.helpers import ROOT, finish, python
from tests.multimodal import helpers
from tests.multimodal.helpers import assert_equal, region_item, seeded
from yolo_data import DataError, ipu, load_config
from yolo_data import multimodal as mm
from yolo_data.cli import main
from yolo_data.multimodal import synthetic
from yolo_data.multimodal.pipelines import PIPELINES

every_pipeline = pytest.mark.parametrize("name", PIPELINES)


@pytest.fixture(autouse=True)
def small_data(monkeypatch, tmp_path_factory, cache):
    for module in ("lmdb", "lz4", "msgpack", "pyarrow"):
        pytest.importorskip(module)
    monkeypatch.setattr(synthetic, "SIZE", synthetic.Size(5, 8, 6))
    monkeypatch.setenv("YOLO_DATA_CACHE", str(tmp_path_factory.getbasetemp() / "multimodal"))


def pipeline(name, *overrides, seed=0):
    cfg = load_config(f"configs/multimodal-{name}.yaml", ["model.image_size", 16, *overrides])
    return mm.open_pipeline(cfg, seed=seed)


class Together:
    """Every pipeline as one dataset and collate, so that they share a slow process start."""

    def __init__(self):
        self.parts = {name: pipeline(name) for name in PIPELINES}

    def __len__(self):
        return 5

    def __getitem__(self, index):
        return {name: dataset[index] for name, (dataset, _) in self.parts.items()}

    def set_epoch(self, epoch):
        for dataset, _ in self.parts.values():
            getattr(dataset, "set_epoch", int)(epoch)

    def __call__(self, items, batch_size=2):
        return {
            name: collate([item[name] for item in items], batch_size=batch_size)
            for name, (_, collate) in self.parts.items()
        }


@every_pipeline
@pytest.mark.parametrize("mode", ["train", "test"])
def test_each_config_gives_batches_of_one_shape_that_follow_the_seed(name, mode):
    def epoch(seed):
        parts = pickle.loads(pickle.dumps(pipeline(name, "model.mode", mode, seed=seed)))
        loader = mm.BatchLoader(*parts, batch_size=4, seed=seed, rank=0, world_size=2)
        return list(loader)

    batches = epoch(1)
    tensors = [{key: batch[key] for key in batch if key != "meta"} for batch in batches]
    outlines = {tuple((k, v.dtype, v.shape) for k, v in batch.items()) for batch in tensors}
    assert len(outlines) == 1 and all(len(value) == 4 for value in tensors[0].values())
    assert not batches[-1]["sample_valid"].all()
    assert_equal(epoch(1), batches)
    with pytest.raises(AssertionError):
        assert_equal(epoch(2), batches)


@pytest.mark.slow
def test_spawned_workers_give_the_same_batches_in_every_epoch():
    together, state = Together(), torch.get_rng_state()
    plain = mm.BatchLoader(together, together, batch_size=2)
    with mm.BatchLoader(together, together, batch_size=2, num_workers=1) as loader:
        next(iter(loader))
        workers = multiprocessing.active_children()
        for _ in range(2):
            assert_equal(list(loader), list(plain))
        assert {*multiprocessing.active_children()} <= {*workers}
    assert len(multiprocessing.active_children()) < len(workers)
    assert torch.equal(state, torch.get_rng_state())


def test_bad_input_in_a_worker_keeps_its_one_line_message(tmp_path):
    images = {"a.npz": helpers.detections(12), "b.npz": helpers.detections(12)}
    store = mm.DetectFeatNpz(helpers.write_npz_folder(tmp_path, images))
    (tmp_path / "b.npz").unlink()
    parts = mm.OnlyImgMrfrDataset(0.1, store), mm.mrfr_only_img_collate
    others = {*multiprocessing.active_children()}
    with pytest.raises(KeyError, match=r"^Cannot read 'b\.npz' in .*directory\.$"):
        next(iter(mm.BatchLoader(*parts, batch_size=2, num_workers=1)))
    assert {*multiprocessing.active_children()} <= others


@pytest.mark.slow
def test_every_pipeline_works_in_torchs_own_loader():
    together = Together()
    together.set_epoch(3)
    make = partial(DataLoader, together, batch_size=2, collate_fn=together)
    assert_equal(list(make(num_workers=1, multiprocessing_context="spawn")), list(make()))


@pytest.mark.parametrize("asynchronous", [True, False])
def test_every_pipeline_passes_through_poptorchs_ring(poptorch, asynchronous):
    together, options = Together(), poptorch.Options().deviceIterations(2)
    make_loader = partial(mm.BatchLoader, together, together, seed=4)
    plain = make_loader(batch_size=4)
    with ipu.wrap(make_loader, options, micro_batch_size=2, asynchronous=asynchronous) as loader:
        for epoch in (0, 1, 7):
            loader.set_epoch(epoch), plain.set_epoch(epoch)
            for batch, expected in itertools.zip_longest(loader, plain):
                assert_equal(batch, expected)


class Numbers:
    def __init__(self, count):
        self.count, self.epoch = count, None

    def __len__(self):
        return self.count

    def set_epoch(self, epoch):
        self.epoch = epoch

    def __getitem__(self, index):
        return {"pair": torch.tensor([self.epoch, index]), "meta": index}


def numbers(count, **arguments):
    collate = mm.MetaCollate(collate=mm.VarLengthCollate(-1, max_shape={}))
    return mm.BatchLoader(Numbers(count), collate, **arguments)


@pytest.mark.parametrize("shuffle", [True, False])
def test_ranks_take_equal_steps_and_see_each_sample_once(shuffle):
    for count, size, ranks in itertools.product((1, 3, 8, 13), (1, 4), (1, 2, 5)):
        seen = []
        for rank in range(ranks):
            loader = numbers(count, batch_size=size, shuffle=shuffle, rank=rank, world_size=ranks)
            loader.set_epoch(3)
            batches = list(loader)
            assert len(batches) == len(loader) == -(-count // (size * ranks))
            for batch in batches:
                fillers = size - len(batch["meta"])
                assert (
                    batch["pair"].tolist() == [[3, n] for n in batch["meta"]] + [[-1, -1]] * fillers
                )
                assert torch.equal(batch["sample_valid"], batch["pair"][:, 0] == 3)
                seen += batch["meta"]
        assert (sorted(seen) if shuffle or ranks > 1 else seen) == list(range(count))


def test_a_rank_with_no_sample_left_gets_a_batch_without_targets():
    items = [region_item(seeded(), True, False)]
    for collate in (mm.mrfr_collate, partial(mm.mrfr_collate, max_masked=8)):
        (batch,) = mm.BatchLoader(items, collate, batch_size=2, rank=1, world_size=2)
        assert not batch["feat_targets"].any() and not batch["img_mask_tgt"].any()
        assert batch["attn_masks"].sum(dim=1).tolist() == [1, 1]


def test_the_order_changes_with_the_epoch_and_a_run_resumes():
    loader, resumed = numbers(30, batch_size=4), numbers(30, batch_size=4)
    first, second = ([batch["meta"] for batch in loader] for _ in range(2))
    assert first != second and loader.epoch == 2
    batches = iter(loader)
    next(batches)
    resumed.load_state_dict(json.loads(json.dumps(loader.state_dict())))
    assert_equal(list(resumed), list(batches))
    with pytest.raises(DataError, match="seed was 0 and is 1"):
        numbers(30, batch_size=4, seed=1).load_state_dict(loader.state_dict())
    with pytest.raises(DataError, match="empty"):
        numbers(0, batch_size=4)


@every_pipeline
def test_bench_reports_each_pipeline(name, capsys):
    assert main(["bench", "--pipeline", name, "--json", "--epochs", "2", "--batch-size", "4"]) == 0
    report = json.loads(capsys.readouterr().out)
    assert report["pipeline"] == name and report["images"] == 2 * len(pipeline(name)[0])
    assert report["images_per_second"] == pytest.approx(report["images"] / report["seconds"])


def test_bench_takes_a_config_and_a_users_features(tmp_path, capsys):
    folder = helpers.write_npz_folder(tmp_path, {"a.npz": helpers.detections(12)})
    assert main(["bench", str(folder), "--config", "configs/multimodal-mrc-image.yaml"]) == 0
    assert "images/s (3 images" in capsys.readouterr().out
    database = helpers.write_detections(tmp_path / "db", {}, "all") / "all"
    assert main(["bench", str(database), "--pipeline", "mrc-image"]) == 1
    assert "Name the folder of features that holds it" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("--pipeline mrc nowhere", "nowhere does not exist"),
        ("--pipeline visdial .", "multimodal.features"),
        ("--pipeline mrfr multimodal.features .", "needs both"),
        ("--pipeline captions .", "no .arrow files"),
        ("--pipeline mrc --device cuda", "on the CPU"),
        ("--pipeline mrc multimodal.overflow error multimodal.max_regions 2", "max_regions is 2"),
        ("multimodal.pipeline mlm", "must be one of collate, visdial"),
    ],
)
def test_bench_gives_one_line_for_bad_input(arguments, message, capsys, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    assert main(["bench", *arguments.split()]) == 1
    assert message in capsys.readouterr().err.splitlines()[-1]


@pytest.mark.parametrize(
    ("name", "module"),
    [("visdial", "lmdb"), ("mrc", "msgpack"), ("mrc", "lz4.frame"), ("captions", "pyarrow")],
)
def test_a_missing_library_names_the_extra(name, module, monkeypatch, capsys):
    monkeypatch.setitem(sys.modules, module, None)
    assert main(["bench", "--pipeline", name]) == 1
    assert "yolo_data[multimodal]" in capsys.readouterr().err


def test_the_formulas_in_the_docs_count_what_tuples_lost():
    table = (ROOT / "docs/reference/multimodal.md").read_text().partition("| What was cut |")[2]
    tokens, _, regions, nodes, rows = re.findall(r"\| `([^`]* - [^`]*)` \w+ \|", table)
    utterances = [[5] * 4, [5] * 3, [], [5] * 2]
    seps = mm.encode_input(utterances, 0, 1, 2, 3, max_seq_len=6, overflow="truncate")[2]
    assert eval(tokens, {"utterances": utterances, "sep_indices": seps}) == 5 + 4
    array = torch.ones(7, 5).numpy()
    mask = mm.encode_image_input(array, 7, array, array, max_regions=4, overflow="truncate")[2]
    assert eval(regions, {"num_boxes": 7, "image_mask": mask}) == 3
    graphs, limits = torch.tensor([0, 0, 0, -1, 1, 2]), {"batch_size": 2, "max_nodes": 2}
    _, valid = mm.to_dense_batch(torch.ones(6, 1), graphs, **limits, overflow="truncate")
    assert eval(nodes, {"batch_idx": graphs, "valid": valid}) == 2
    _, valid = mm.VarLengthCollate(max_shape=(2,), overflow="truncate")([array])
    assert eval(rows, {"batch": [array], "valid": valid, "i": 0}) == 5


def test_synthetic_folders_keep_their_names(cache, monkeypatch):
    monkeypatch.setenv("YOLO_DATA_CACHE", str(cache))
    pipeline("captions")
    names = sorted(folder.name for folder in (cache / "synthetic").iterdir())
    assert names == ["5.v1", "captions-5-8-6.v1"]


def test_the_package_imports_and_collates_without_the_extra():
    code = (
        "import sys; sys.modules.update(dict.fromkeys("
        "['lmdb', 'lz4', 'msgpack', 'pyarrow', 'transformers']));"
        "import torch, yolo_data.cli, yolo_data.multimodal as mm;"
        "print(mm.VarLengthCollate()([torch.ones(2)]).tolist())"
    )
    assert finish(python("-c", code))[:2] == (0, "[[1.0, 1.0]]\n")


def test_a_mistyped_mode_is_refused_and_val_means_test():
    with pytest.raises(DataError, match="trian"):
        pipeline("visdial", "model.mode", "trian")
    assert_equal(*(pipeline("visdial", "model.mode", mode)[0][0] for mode in ("val", "test")))
