"""The encoders of a dialog's tokens, regions and question edges."""

import copy
import random

import numpy as np
import pytest
import torch

from tests.multimodal import oracles
from tests.multimodal.helpers import assert_equal, assert_rate, seeded
from yolo_data import DataError
from yolo_data import multimodal as mm

IDS = 101, 102, 103
RING = [[0, 1], [1, 2], [2, 3], [3, 0]]
UNMASKED = torch.full((1, 10), -1)


def dialog(rng, count):
    return [rng.integers(0, 99, rng.integers(0, 6)).tolist() for _ in range(count)]


def regions(count, rng):
    return [rng.uniform(1, 2, (count, width)) for width in (4, 5, 3)]


@pytest.mark.parametrize("seed", range(30))
def test_tokens_match_the_loop(seed):
    rng = seeded(seed)
    given = dialog(rng, rng.integers(2, 8)), seed % 2, *IDS, 44, 7, [0, 0.3, 1][seed % 3]
    expected = oracles.encode_tokens(*given, seeded(seed))
    assert_equal(mm.encode_input_with_mask(*given, rng=seeded(seed)), expected)
    assert_equal(mm.encode_input(*given, rng=seeded(seed)), expected[:4] + expected[5:])


@pytest.mark.parametrize("seed", range(30))
def test_truncation_drops_the_fewest_utterances_from_the_front(seed):
    rng = seeded(seed)
    utterances, length, count = dialog(rng, 8), int(rng.integers(13, 30)), int(rng.integers(2, 9))
    first = next(
        first
        for first in range(8)
        if 8 - first <= count and 1 + sum(len(u) + 1 for u in utterances[first:]) <= length
    )
    settings = *IDS, length, count, 1
    expected = oracles.encode_tokens(utterances[first:], (1 + first) % 2, *settings, rng)
    assert_equal(mm.encode_input_with_mask(utterances, 1, *settings, overflow="truncate"), expected)


def test_tokens_are_masked_at_the_rate_and_special_ones_never():
    rng, utterances = seeded(), [[7] * 20, [8] * 9, [0] * 10]
    results = [mm.encode_input(utterances, 1, *IDS, 50, rng=rng) for _ in range(2000)]
    is_masked = torch.cat([result[3] for result in results]) > -1
    assert torch.equal(is_masked, torch.cat([result[0] for result in results]) == 103)
    counts = is_masked.sum(dim=0).tolist()
    for place, count in enumerate(counts):
        assert_rate(count, 2000, 0 if place in (0, 21, 31) or place >= 42 else 0.2)
    assert_rate(sum(counts), 2000 * 39, 0.2)


def test_two_utterances_are_enough_and_one_is_without_a_question():
    assert mm.encode_input([[5, 6], [7]], 0, *IDS)[-2:] == (1, 3)
    assert mm.encode_input_with_mask([[5]], 0, *IDS, get_q_limits=False)[-2:] == (-1, -1)
    with pytest.raises(DataError, match="no utterances"):
        mm.encode_input_with_mask([], 0, *IDS, get_q_limits=False)


@pytest.mark.parametrize(
    ("utterances", "arguments", "message"),
    [
        ([], {}, "too few utterances"),
        ([[5]], {}, r"\[\[5\]\] has too few utterances"),
        ([[5]] * 3, {"max_seq_len": 6}, "7 tokens, and max_seq_len is 6"),
        ([[5]] * 3, {"max_sep_len": 2}, "3 utterances, and max_sep_len is 2"),
        ([[5]] * 3, {"max_seq_len": 4, "overflow": "truncate"}, "5 tokens when cut"),
        ([[5]] * 3, {"max_sep_len": 1, "overflow": "truncate"}, "2 utterances when cut"),
        ([[5]] * 3, {"start_segment": 2}, "0 or 1, not 2"),
        ([[5]] * 3, {"mask_prob": 1.1}, "mask_prob must be"),
        ([[5]] * 3, {"mask_prob": float("nan")}, "mask_prob must be"),
        ([[5]] * 3, {"rng": 0}, "default_rng"),
    ],
)
def test_a_bad_dialog_is_refused(utterances, arguments, message):
    with pytest.raises(DataError, match=message):
        mm.encode_input(utterances, **{"start_segment": 1, **arguments}, CLS=1, SEP=2, MASK=3)


@pytest.mark.parametrize("seed", range(30))
def test_regions_match_the_loop(seed):
    rng = seeded(seed)
    arrays, count, limit = regions(8, rng), int(rng.integers(1, 9)), int(rng.integers(1, 9))
    given = arrays[0], count, *arrays[1:], limit, [0, 0.4, 1][seed % 3]
    before = copy.deepcopy(given)
    result = mm.encode_image_input(*given, rng=seeded(seed), overflow="truncate")
    assert_equal(given, before)
    assert_equal(result, oracles.encode_image(*given, seeded(seed)))


def test_regions_are_labelled_and_zeroed_at_the_rates_and_padding_never():
    rng, trials = seeded(), 5000
    features, *others = regions(5, rng)
    results = [mm.encode_image_input(features, 5, *others, 9, 0.3, rng=rng) for _ in range(trials)]
    labels = torch.stack([result[4] for result in results])
    is_zeroed = torch.stack([~result[0].any(dim=1) for result in results])
    assert (labels[:, 0] == 0).all() and (labels[:, 5:] == -1).all()
    assert (labels == 1).any(dim=1).all() and (labels[:, 1:5][is_zeroed[:, 1:5]] == 1).all()
    for row in range(5):
        assert_rate(int(is_zeroed[:, row].sum()), trials, 0.3 * 0.9)
        assert_rate(int((labels[:, row] == 1).sum()), trials, (1 - 0.7 * 3 / 4) * (row > 0))


@pytest.mark.parametrize(
    ("rows", "count", "message"), [(1, 3, "features has"), (2, 0, "no regions")]
)
def test_missing_regions_are_refused(rows, count, message):
    features, *others = regions(rows, seeded())
    with pytest.raises(DataError, match=message):
        mm.encode_image_input(features, count, *others)


@pytest.mark.parametrize("seed", range(40))
def test_edges_match_the_loop(seed):
    rng = seeded(seed)
    count = int(rng.integers(0, 12))
    pairs, rows = rng.integers(0, 5, (count, 2)).tolist(), np.eye(6)[rng.integers(0, 6, count)]
    mask = torch.from_numpy(rng.choice([-1, -1, 0, 9], (1, 10)))
    given = pairs, rows, mask, (3, 7), [0, 0.5, 1][seed % 3], int(rng.integers(1, 6))
    before = copy.deepcopy(given)
    result = mm.question_edge_masking(*given, rng=seeded(seed))
    assert_equal(given, before)
    assert_equal(result, oracles.mask_edges(*given, seeded(seed)))


def test_edges_are_masked_at_the_rate_and_the_first_is_forced():
    rng, rows = seeded(), np.eye(5)[:4]
    masked = [
        mm.question_edge_masking(RING, rows, UNMASKED, (3, 7), rng=rng)[0] for _ in range(3000)
    ]
    for edge, count in enumerate(np.sum(masked, axis=0)[:, -1]):
        assert_rate(count, 3000, 0.4 + 0.6**4 * (edge == 0))


@pytest.mark.parametrize(
    "container",
    [
        lambda rows: rows.astype(np.uint8),
        lambda rows: rows.tolist(),
        lambda rows: tuple(map(tuple, rows.astype(int).tolist())),
        lambda rows: list(rows.copy()),
        lambda rows: torch.tensor(rows).bfloat16(),
        lambda rows: list(torch.tensor(rows)),
    ],
)
@pytest.mark.parametrize("kind", [list, np.array, torch.tensor])
def test_edges_come_in_any_container_and_those_past_max_len_stay(container, kind):
    rows, pairs = container(np.eye(5)[:4]), kind(np.array(RING, float).tolist())
    result = mm.question_edge_masking(pairs, rows, kind([-1] * 10), kind([3, 7]), 1, 2)
    assert_equal(
        result, (container(np.eye(5)[[4, 4, 2, 3]]), [0, 1], [0, 1], [1, 2], [3, 4], [4, 5])
    )
    assert_equal(rows, container(np.eye(5)[:4]))


@pytest.mark.parametrize(
    ("pairs", "rows", "message"),
    [
        (RING[:2], [[0, 1], [1, 1]], "edge 1 are not one-hot"),
        (RING[:2], [[0, 0], [0, 1]], "edge 0 are not one-hot"),
        (RING[:2], [[0, 1], [0.5, 0.5]], "edge 1 are not one-hot"),
        (RING[:2], [[0, 1], [1]], "Edge 1 has 1 classes"),
        ([[0, 1], [-1, 0]], [[0, 1]] * 2, "Edge 1 joins"),
        ([[0.5, 1]], [[0, 1]], "Edge 0 joins"),
        (RING, [[0, 1]], "Expected"),
    ],
)
def test_a_bad_edge_is_named(pairs, rows, message):
    with pytest.raises(DataError, match=message):
        mm.question_edge_masking(pairs, rows, UNMASKED, (3, 7))


def test_without_a_generator_draws_are_fresh_and_global_state_is_left_alone():
    def states():
        return random.getstate(), np.random.get_state()[1].tolist(), torch.get_rng_state().tolist()

    before, (features, *others) = states(), regions(99, seeded())
    for draw in (
        lambda: mm.encode_input([[7] * 200, []], 0, *IDS)[0].tolist(),
        lambda: mm.encode_image_input(features, 99, *others, 99, 0.5)[4].tolist(),
        lambda: mm.question_edge_masking(RING * 25, [[1, 0]] * 100, UNMASKED, (3, 7), 0.5, 99)[0],
    ):
        assert draw() != draw()
    assert states() == before
