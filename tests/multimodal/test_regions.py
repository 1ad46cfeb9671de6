"""Masked region modelling: the collates, the losses that they lead to, and the datasets."""

import copy
import importlib
import itertools
import pickle

import numpy as np
import pytest
import torch
from torch import nn

from tests.multimodal import helpers, oracles
from tests.multimodal.helpers import COLLATES, assert_equal, assert_rate, region_item, seeded
from yolo_data import DataError
from yolo_data import multimodal as mm

every_collate = pytest.mark.parametrize(
    ("collate", "has_text", "has_labels"), COLLATES.values(), ids=list(COLLATES)
)
ROOMY = {"max_txt_len": 9, "max_regions": 10, "max_masked": 8, "batch_size": 6}
TIGHT = {"max_txt_len": 4, "max_regions": 5, "max_masked": 2, "batch_size": 6}


def usable(limits, has_text):
    return {key: value for key, value in limits.items() if has_text or key != "max_txt_len"}


@every_collate
@pytest.mark.parametrize(("limits", "overflow"), [(ROOMY, "error"), (TIGHT, "truncate")])
def test_every_mix_of_limits_matches_the_loop(collate, has_text, has_labels, limits, overflow):
    rng, limits = seeded(), usable(limits, has_text)
    for is_set in list(itertools.product([False, True], repeat=len(limits))) * 3:
        chosen = dict(itertools.compress(limits.items(), is_set), overflow=overflow)
        items = [region_item(rng, has_text, has_labels) for _ in range(rng.integers(1, 7))]
        before, batch = copy.deepcopy(items), collate(items, **chosen)
        assert_equal(batch, oracles.collate_regions(items, has_text, has_labels, **chosen))
        assert_equal(items, before)
        assert batch["img_masks"].data_ptr() != batch["img_mask_tgt"].data_ptr()


@every_collate
def test_with_all_limits_shapes_are_fixed_and_padding_is_never_a_target(
    collate, has_text, has_labels
):
    rng, outlines = seeded(), set()
    for count in [1, 2, 3, 4, 5, 6] * 5:
        items = [region_item(rng, has_text, has_labels) for _ in range(count)]
        batch = collate(items, **usable(TIGHT, has_text), overflow="truncate")
        outlines.add(tuple((key, value.dtype, value.shape) for key, value in batch.items()))
        assert all(len(value) == 6 and value.is_contiguous() for value in batch.values())
        valid, index = batch["target_valid"], batch["target_index"]
        assert batch["attn_masks"].gather(1, index)[valid].all() and not valid[count:].any()
        assert torch.equal(batch["img_mask_tgt"].gather(1, index) & valid, valid)
        assert batch["img_pos_feat"][batch["img_masks"]].all()
        assert valid.sum() == batch["img_masks"].sum() == batch["img_mask_tgt"].sum()
    assert len(outlines) == 1


class Model(nn.Module):
    """One layer of attention over the joined sequence, as in UNITER."""

    def __init__(self, outputs):
        super().__init__()
        self.words, self.places = nn.Embedding(50, 8), nn.Embedding(20, 8)
        self.regions, self.boxes = nn.Linear(4, 8), nn.Linear(7, 8)
        self.query, self.head = nn.Linear(8, 8), nn.Linear(8, outputs)

    def forward(self, batch):
        dtype = self.head.weight.dtype
        x = self.regions(batch["img_feat"].to(dtype)) + self.boxes(batch["img_pos_feat"].to(dtype))
        if "input_ids" in batch:
            text = self.words(batch["input_ids"]) + self.places(batch["position_ids"])
            x = torch.cat([text, x], 1).gather(
                1, batch["gather_index"][..., None].expand(-1, -1, 8)
            )
        scores = self.query(x) @ x.transpose(1, 2)
        scores = scores.masked_fill(batch["attn_masks"][:, None] == 0, -torch.inf)
        return self.head(x + scores.softmax(-1) @ x)


def errors(outputs, batch):
    if "feat_targets" in batch:
        return (outputs - batch["feat_targets"]).square().mean(-1)
    return -(outputs.log_softmax(-1) * batch["label_targets"]).sum(-1)


def fixed_loss(model, batch):
    outputs, valid = model(batch), batch["target_valid"]
    picked = outputs.gather(1, batch["target_index"][..., None].expand(-1, -1, outputs.shape[2]))
    return (errors(picked, batch) * valid).sum() / valid.sum().clamp(min=1)


@every_collate
def test_the_fixed_loss_and_its_gradients_equal_the_variable_ones(collate, has_text, has_labels):
    rng, model = seeded(), Model(3 if has_labels else 4).double()
    for count in (1, 4, 6):
        items = [region_item(rng, has_text, has_labels) for _ in range(count)]
        batch = collate(items)
        variable = errors(model(batch)[batch["img_mask_tgt"]], batch).mean()
        fixed = fixed_loss(model, collate(items, **usable(ROOMY, has_text)))
        results = [
            (loss, torch.autograd.grad(loss, [model.regions.weight, model.query.weight]))
            for loss in (fixed, variable)
        ]
        torch.testing.assert_close(*results, rtol=1e-10, atol=1e-10)


def test_a_compiled_model_is_traced_once_in_an_epoch_of_ragged_data():
    def traces(batches):
        graphs = []
        importlib.import_module("torch._dynamo").reset()
        model = torch.compile(Model(4), backend=lambda graph, _: graphs.append(graph) or graph)
        for batch in batches:
            assert model(batch).isfinite().all()
        return len(graphs)

    def collate(items, batch_size):
        return mm.mrfr_collate(items, **{**ROOMY, "batch_size": batch_size})

    rng = seeded()
    items = [region_item(rng, True, False) for _ in range(22)]
    assert traces(mm.BatchLoader(items, collate, batch_size=4)) == 1
    assert traces([mm.mrfr_collate(items[:4]), mm.mrfr_collate(items[4:6])]) == 2


@pytest.mark.parametrize(
    ("limits", "message"),
    [
        ({"max_txt_len": 4}, "sample 1 has 5 tokens, and max_txt_len is 4"),
        ({"max_regions": 5}, "sample 1 has 6 regions, and max_regions is 5"),
        ({"max_masked": 5}, "sample 1 has 6 masked regions, and max_masked is 5"),
        ({"batch_size": 1, "overflow": "truncate"}, "2 samples, and batch_size is 1"),
        ({"max_masked": 0}, "max_masked must be"),
        ({"overflow": "cut"}, "overflow must be"),
    ],
)
def test_overflow_names_the_limit_and_the_sample(limits, message):
    sizes = ((2, 3), (1, 2)), ((5, 6), (6, 7))
    items = [region_item(seeded(), True, False, *size, rate=1) for size in sizes]
    with pytest.raises(DataError, match=message):
        mm.mrfr_collate(items, **limits)


def test_items_that_do_not_belong_together_are_refused():
    item, wide = (region_item(seeded(), False, False, widths=(width, 3)) for width in (4, 5))
    for items, message in (
        ([], "empty"),
        ([item, wide], r"sample 1 has img_feat of shape \(\d, 5\)"),
        ([item, (item[0][1:], *item[1:])], "sample 1 has img_feat .* regions in its img_mask"),
        ([region_item(seeded(), True, False)], "collate that matches"),
    ):
        with pytest.raises(DataError, match=message):
            mm.mrfr_only_img_collate(items)


def test_the_gather_index_moves_regions_up_to_the_text():
    expected = torch.tensor([[0, 3, 4, 3, 4], [0, 1, 2, 3, 4]])
    assert_equal(mm.get_gather_index([1, 3], [2, 1], 2, 3, 5), expected)
    for arguments in ((3, 3, 5), (2, 2, 5), (2, 3, 3)):
        with pytest.raises(DataError):
            mm.get_gather_index([1, 3], [2, 1], *arguments)


class Images:
    """A store of one's own, whose counts exceed its rows."""

    def __init__(self, counts):
        self.arrays = {name: helpers.detections(count) for name, count in counts.items()}
        self.name2nbb = {name: count + 1 for name, count in counts.items()}

    def get_dump(self, name):
        return {key: array.astype(np.float32) for key, array in self.arrays[name].items()}

    def __getitem__(self, name):
        return tuple(torch.tensor(self.get_dump(name)[key]) for key in ("features", "norm_bb"))


def test_each_dataset_gives_its_parts_in_order(tmp_path):
    images, text = Images({"a": 3, "b": 2}), {"input_ids": [5, 6], "img_fname": "b"}
    texts = mm.TxtTokLmdb(helpers.write_texts(tmp_path / "texts", {"t": text}))
    dump = {key: torch.tensor(array) for key, array in images.get_dump("b").items()}
    boxes, mask = dump["norm_bb"], torch.ones(2, dtype=torch.bool)
    arrays = dump["features"], torch.hstack([boxes, (boxes[:, 4] * boxes[:, 5])[:, None]])
    ids, tail = torch.tensor([101, 5, 6, 102]), (torch.ones(6).long(), mask, torch.arange(6) > 3)
    labels, attention = dump["soft_labels"], torch.ones(2).long()
    assert_equal(list(mm.MrfrDataset(1, texts, images)), [(ids, *arrays, *tail)])
    assert_equal(list(mm.MrcDataset(1, texts, images)), [(ids, *arrays, labels, *tail)])
    assert_equal(mm.OnlyImgMrfrDataset(1, images)[1], (*arrays, attention, mask))
    assert_equal(mm.OnlyImgMrcDataset(1, images)[-1], (*arrays, labels, attention, mask))
    with_text, without = mm.MrcDataset(1, texts, images), mm.OnlyImgMrcDataset(1, images)
    assert (with_text.ids, with_text.lens) == (["t"], [5])
    assert (without.ids, without.lens, len(without)) == (["a", "b"], [4, 3], 2)
    with pytest.raises(KeyError, match="lacks 'b', the image of text 't'"):
        mm.MrfrDataset(1, texts, Images({"a": 3}))


@pytest.mark.parametrize("rate", [0, 0.15])
def test_regions_are_masked_at_the_rate_and_one_always_is(rate):
    dataset, masks = mm.OnlyImgMrfrDataset(rate, Images({"a": 5}), rng=seeded()), []
    for epoch in range(3000):
        dataset.set_epoch(epoch)
        masks.append(dataset[0][-1])
    assert torch.stack(masks).any(dim=1).all()
    for count in torch.stack(masks).sum(dim=0).tolist():
        assert_rate(count, 3000, rate + (1 - rate) ** 5 / 5)


def test_masks_follow_the_seed_the_epoch_and_the_index_and_nothing_else():
    def masks(dataset, order=(0, 1)):
        return {index: tuple(dataset[index][-1].tolist()) for index in order}

    images = Images({"a": 99, "b": 99})
    dataset, twin, other = (mm.OnlyImgMrcDataset(0.5, images, rng=seeded(n)) for n in (1, 1, 2))
    first = masks(dataset)
    assert first == masks(twin, (1, 1, 0)) == masks(pickle.loads(pickle.dumps(dataset)))
    dataset.set_epoch(1)
    assert len({*first.values(), *masks(other).values(), *masks(dataset).values()}) == 6
    unseeded = mm.OnlyImgMrcDataset(0.5, images)
    assert masks(unseeded) != masks(unseeded)


def test_an_image_without_regions_or_labels_is_named():
    images = Images({"bare": 0, "plain": 1})
    del images.arrays["plain"]["soft_labels"]
    with pytest.raises(DataError, match="'bare' has no regions"):
        mm.OnlyImgMrfrDataset(0.1, images)[0]
    with pytest.raises(DataError, match="'plain' has no soft_labels"):
        mm.OnlyImgMrcDataset(0.1, images)[1]
    with pytest.raises(DataError, match="mask_prob"):
        mm.OnlyImgMrcDataset(-0.1, images)
