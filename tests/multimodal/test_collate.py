"""The generic collates, the small helpers, and batches of graphs."""

import copy
import pickle

import numpy as np
import pytest
import torch

from tests.multimodal import oracles
from tests.multimodal.helpers import assert_equal, seeded
from yolo_data import DataError
from yolo_data import multimodal as mm

ones, Collate = torch.ones, mm.VarLengthCollate


def ragged(rng, rank, dtype=torch.float32):
    shapes = [tuple(rng.integers(0, 5, rank)) for _ in range(rng.integers(1, 6))]
    return [torch.tensor(rng.integers(1, 99, shape)).to(dtype) for shape in shapes]


@pytest.mark.parametrize("dtype", [torch.float32, torch.int16, torch.bfloat16])
@pytest.mark.parametrize("rank", range(4))
def test_padding_matches_the_loop_with_and_without_limits(rank, dtype):
    for seed in range(10):
        rng = seeded(seed)
        items, limits = ragged(rng, rank, dtype), tuple(rng.integers(1, 5, rank).tolist())
        before = copy.deepcopy(items)
        batch = Collate(-1)(items)
        assert_equal(batch, oracles.padded(items, -1)[0])
        assert not batch.is_shared()
        if rank:
            fixed = Collate(-1, max_shape=limits, batch_size=6, overflow="truncate")
            fixed = pickle.loads(pickle.dumps(fixed))
            assert_equal(fixed(items), oracles.padded(items, -1, limits, 6))
        assert_equal(items, before)


def test_dicts_gain_masks_and_counts_beside_their_limited_keys():
    items = [
        {"id": np.array(7), "graph": {"edges": ones(size, 2)}, "meta": size} for size in (1, 5)
    ]
    inner = Collate(max_shape={"graph": {"edges": (3,)}}, overflow="truncate")
    edges, valid = oracles.padded([ones(1, 2), ones(5, 2)], 0, (3,), 3)
    expected = {
        "id": torch.tensor([7, 7, 0]),
        "graph": {
            "edges": edges,
            "edges_valid": valid,
            "edges_dropped": torch.tensor([[0], [2], [0]]),
        },
        "sample_valid": torch.tensor([True, True, False]),
        "meta": [1, 5],
    }
    batch = mm.MetaCollate(collate=inner)(items, batch_size=3)
    assert_equal(batch, expected)
    assert list(batch)[-1] == "meta" and "meta" in items[0]
    assert list(Collate(max_shape=(2,))([{"a": ones(1)}])) == ["a", "a_valid"]


def test_arrays_may_be_reversed_read_only_or_byte_swapped():
    values = np.arange(3, dtype=np.int32)
    items = [values[::-1], np.frombuffer(values.tobytes(), np.int32), values.astype(">i4")[:2]]
    expected = torch.tensor([[2, 1, 0], [0, 1, 2], [0, 1, 0]], dtype=torch.int32)
    assert_equal(mm.MetaCollate()(items), expected)


@pytest.mark.parametrize(
    ("arguments", "items", "message"),
    [
        ({}, [], "empty"),
        ({}, [{"k": ones(1).long()}, {"k": ones(1)}], r"\['k'\] is torch.float32 .* sample 1"),
        ({}, [{"k": ones(1)}, {"k": ones(1, 1)}], r"\['k'\].* rank 2 in sample 1"),
        ({}, [{"k": ones(1)}, {"k": ones(1), "more": ones(1)}], "sample 1 has the keys.*'more'"),
        ({}, [{"k": {"j": ones(1)}}, {"k": ones(1)}], r"\['k'\]: sample 1 has no dict"),
        (
            {"max_shape": {"k": (2,)}},
            [{"k": ones(2)}, {"k": ones(3)}],
            "1 has 3.*'k'.*max_shape is 2",
        ),
        ({"max_shape": (3,)}, [ones(1, 2), ones(1, 3)], "a limit for each dimension"),
        ({"max_shape": (3, 3)}, [ones(1)], r"max_shape is \(3, 3\)"),
        ({"max_shape": {"typo": (3,)}}, [{"k": ones(1)}], "'typo'"),
        ({"max_shape": {"k": (3,)}}, [{"k": ones(1), "k_valid": ones(1)}], "'k_valid'"),
        ({"max_shape": {}, "batch_size": 1}, [{"sample_valid": ones(1)}], "'sample_valid'"),
        ({"max_shape": (1,), "batch_size": 1}, [ones(1)] * 2, "2 samples, and batch_size is 1"),
        ({"batch_size": 2}, [ones(1)], "needs max_shape"),
        ({"max_shape": 3}, [ones(1)], "takes tuples"),
        ({"overflow": "drop"}, [ones(1)], "overflow must be"),
    ],
)
def test_a_batch_that_would_be_misread_is_refused(arguments, items, message):
    with pytest.raises(DataError, match=message):
        Collate(**arguments)(items)


@pytest.mark.parametrize(
    ("fill", "dtype"),
    [
        (-1, torch.uint8),
        (-1, torch.bool),
        (0.5, torch.int64),
        (np.nan, torch.int8),
        (1e9, torch.half),
    ],
)
def test_a_fill_that_the_dtype_cannot_hold_is_refused_only_where_it_is_needed(fill, dtype):
    short, long = ones(1, dtype=dtype), ones(2, dtype=dtype)
    assert_equal(Collate(fill)([long, long]), ones(2, 2, dtype=dtype))
    with pytest.raises(DataError, match="cannot hold"):
        Collate(fill)([short, long])
    with pytest.raises(DataError, match="cannot hold"):
        Collate(fill, max_shape=(2,), batch_size=2)([long])
    with pytest.raises(DataError, match="cannot hold"):
        mm.pad_tensors([short[:, None], long[:, None]], pad=fill)


@pytest.mark.parametrize("value", [1, 1.5, "text", [1], (1,), None, np.array(["text"])])
def test_what_is_not_an_array_of_numbers_is_a_type_error(value):
    with pytest.raises(TypeError, match=rf"\['k'\] has the type {type(value).__name__}"):
        Collate()([{"k": value}])


def test_a_missing_meta_key_is_a_key_error():
    with pytest.raises(KeyError, match="Sample 1 has no key 'info'"):
        mm.MetaCollate("info")([{"info": 1}, {}])


def test_the_small_helpers():
    assert mm.flatten([[1], [], (2, [3])]) == [1, 2, [3]]
    assert list(mm.batch_iter("ab", {"num_epochs": 2}))[1:3] == [(0, 1, "b"), (1, 0, "a")]
    lengths = torch.tensor([0, 4, 2])
    for mask in (mm.sequence_mask, mm.build_len_mask_batch):
        for width in (None, 3, 6):
            assert_equal(mask(lengths, width), oracles.length_masks(lengths, width or 4))
        assert mask(lengths.to("meta"), 3).device.type == "meta"
    assert_equal(mm.list2tensorpad([5], 2), torch.tensor([[5, 0]]))
    assert_equal(mm.list2tensorpad([], 1), torch.tensor([[0]]))
    with pytest.raises(DataError, match="3 ids, and max_seq_len is 2"):
        mm.list2tensorpad([1, 2, 3], 2)


def test_pad_tensors_takes_the_first_dtype_and_the_given_lengths():
    items = [ones(1, 2), ones(3, 2).double() * 2]
    assert_equal(
        mm.pad_tensors(items, [1, 2], -1), torch.tensor([[[1.0] * 2, [-1] * 2], [[2] * 2] * 2])
    )
    with pytest.raises(DataError, match="lens is"):
        mm.pad_tensors(items, [2, 3])
    with pytest.raises(DataError, match=r"sample 1 has rows of shape \(1, 3\)"):
        mm.pad_tensors([ones(1, 2), ones(1, 3)])


@pytest.mark.parametrize("seed", range(20))
def test_graphs_in_any_order_are_grouped_and_pass_gradients_back(seed):
    rng = seeded(seed)
    numbers = torch.from_numpy(rng.choice([-1, 0, 1, 3, 4], rng.integers(1, 14)))
    numbers[0] = 3
    feats = torch.from_numpy(rng.random((len(numbers), 2))).requires_grad_()
    expected = oracles.graph_list(feats, numbers)
    assert_equal(mm.to_data_list(feats, numbers), expected)
    assert torch.autograd.gradcheck(lambda x: torch.cat(mm.to_data_list(x, numbers)), feats)
    for size, nodes, overflow in ((5, 13, "error"), (4, 2, "truncate")):
        limits = {"batch_size": size, "max_nodes": nodes, "overflow": overflow}
        dense = mm.to_dense_batch(feats, numbers, **limits)
        plain = oracles.dense_graphs(feats, numbers, size, nodes)
        assert_equal(dense, plain)
        assert_equal(
            *(torch.autograd.grad(each[0].square().sum(), feats) for each in (dense, plain))
        )


def test_graph_lists_are_copies_and_may_be_empty():
    feats, none = ones(2, 3), torch.zeros(0, dtype=torch.int64)
    mm.to_data_list(feats, torch.tensor([0, 0]))[0].zero_()
    assert feats.all() and mm.to_data_list(feats[:0], none) == []
    assert mm.to_data_list(feats, torch.tensor([-1, -1])) == []
    dense, valid = mm.to_dense_batch(feats[:0], none, batch_size=2, max_nodes=4)
    assert dense.shape == (2, 4, 3) and not dense.any() and not valid.any()
    dense, _ = mm.to_dense_batch(feats * np.nan, torch.tensor([-1, -1]), batch_size=1, max_nodes=2)
    assert not dense.any()


@pytest.mark.parametrize(
    ("numbers", "message"),
    [
        ([0, 2, 2], "3 graphs, and batch_size is 2"),
        ([1, 1, 1], "sample 1 has 3 nodes, and max_nodes is 2"),
        ([0, 1, -2], "holds -2"),
        ([0, 1], "Expected"),
    ],
)
def test_graphs_that_do_not_fit_are_refused(numbers, message):
    with pytest.raises(DataError, match=message):
        mm.to_dense_batch(ones(3, 2), torch.tensor(numbers), batch_size=2, max_nodes=2)


def test_truncating_graphs_reads_no_value_on_the_host():
    from torch.utils._python_dispatch import TorchDispatchMode

    class Recorder(TorchDispatchMode):
        def __torch_dispatch__(self, function, types, args=(), kwargs=None):
            tags.update(function.tags)
            return function(*args, **(kwargs or {}))

    tags, feats, numbers = set(), ones(3, 2), torch.tensor([0, 5, 0])
    reading = {torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape}
    with Recorder():
        mm.to_dense_batch(feats, numbers, batch_size=2, max_nodes=1, overflow="truncate")
        assert not tags & reading
        mm.to_dense_batch(feats, numbers, batch_size=6, max_nodes=2)
        assert tags & reading


@pytest.mark.real_gpu
def test_a_cuda_graph_captures_the_truncating_form():
    feats, numbers = torch.rand(4, 2, device="cuda"), torch.zeros(4, device="cuda").long()
    limits = {"batch_size": 2, "max_nodes": 2, "overflow": "truncate"}
    mm.to_dense_batch(feats, numbers, **limits)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        dense, _ = mm.to_dense_batch(feats, numbers, **limits)
    numbers.copy_(torch.tensor([1, 0, 1, 1]))
    graph.replay()
    assert_equal(dense.cpu(), oracles.dense_graphs(feats.cpu(), numbers.cpu(), 2, 2)[0])
