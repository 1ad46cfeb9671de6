"""Reading VisDial, and the dataset over it."""

import json
import pickle

import numpy as np
import pytest
import torch

from tests.helpers import write
from tests.multimodal.helpers import assert_equal, assert_rate, seeded
from yolo_data import DataError
from yolo_data import multimodal as mm

ANSWERS = ["20", "21", "22 22", "23 " * 9]


def numbers(text):
    return [int(word) for word in text.split()]


def entry(question, answer=0):
    return {
        "question": question,
        "answer": answer,
        "answer_options": [0, 1, 2, 3],
        "gt_index": answer,
    }


def written(folder, *dialogs):
    listed = [
        {"image_id": 7 + number, "caption": "1 2", "dialog": rounds}
        for number, rounds in enumerate(dialogs)
    ]
    data = {"questions": ["10", "11 11", "12"], "answers": ANSWERS, "dialogs": listed}
    return write(folder / "visdial.json", "\ufeff" + json.dumps({"data": data}))


def dataset(file, **arguments):
    regions = np.ones((5, 4)), 5, np.ones((5, 5)), np.ones((5, 3))
    settings = {"max_regions": 5, "max_seq_len": 30, "rng": seeded(), **arguments}
    return mm.VisDialDataset(file, numbers, {7: regions, 8: regions}, **settings)


def real_tokens(item):
    tokens = torch.where(item["masked_tokens"] < 0, item["tokens"], item["masked_tokens"])
    return tokens[item["input_mask"] == 1].tolist()


def test_each_round_has_its_history_and_what_the_file_lacks_is_none(tmp_path):
    last = [{"question": 2, "answer": 1}, {"question": 0, "answer_options": [2, 0]}]
    rounds = mm.read_visdial(written(tmp_path, [entry(1, 2)], last), lambda text: numbers(text))
    assert list(pickle.loads(pickle.dumps(rounds))) == [
        (7, 1, [[1, 2], [11, 11]], 1, [22, 22], [numbers(text) for text in ANSWERS], 2),
        (8, 1, [[1, 2], [12]], 1, [21], None, None),
        (8, 2, [[1, 2], [12], [21], [10]], 1, None, [[22, 22], [20]], None),
    ]
    assert rounds[-1].round_id == 2 and rounds[1:] == [rounds[1], rounds[2]]


@pytest.mark.parametrize("limit", [1, 2, 3, 4])
def test_a_long_history_is_cut_to_leave_room_for_the_answer(tmp_path, limit):
    file = written(tmp_path, [entry(number, number) for number in range(3)])
    whole = [[1, 2], [10], [20], [11, 11], [21], [12], [22, 22]]
    for record in mm.read_visdial(file, numbers, max_rounds=limit, overflow="truncate"):
        expected, segment = whole[: 2 * record.round_id + 1], 1
        if len(expected) > 2 * limit - 1:
            expected, segment = expected[-2 * limit :], 0
        assert ([*record.utterances, record.answer], record.start_segment) == (expected, segment)


@pytest.mark.parametrize(
    ("rounds", "message"),
    [
        ([entry(3)], "round 1: 3 is not an index into the 3 questions"),
        ([entry(0), {"question": 0, "answer": -1}], "round 2: -1 is not an index"),
        ([{"question": "what"}], "round 1: 'what' is not an index"),
        ([{"answer": 0}], "round 1 has no 'question'"),
        ([{"question": 0}, entry(0)], "round 2: the round before it has no answer"),
        ([{**entry(0), "gt_index": 4}], "round 1: gt_index is 4"),
    ],
)
def test_a_bad_round_is_named(tmp_path, rounds, message):
    with pytest.raises(DataError, match=rf"visdial.json: dialog 1 \(image 8\), {message}"):
        mm.read_visdial(written(tmp_path, [entry(0)], rounds), numbers)


def test_a_file_or_a_setting_that_cannot_serve_is_named(tmp_path):
    with pytest.raises(DataError, match=r"lists under data\.questions"):
        mm.read_visdial(write(tmp_path / "a.json", "{}"), numbers)
    with pytest.raises(DataError, match="must return a list of ids"):
        mm.read_visdial(written(tmp_path, []), str.split)
    with pytest.raises(DataError, match=r"No round .* has an answer"):
        dataset(written(tmp_path, [{"question": 0}]))
    file = written(tmp_path, [entry(0)])
    with pytest.raises(DataError, match=r"Round 1 of image 7 .* 8 tokens, and max_seq_len is 7"):
        dataset(file, max_seq_len=7)[0]
    empty = {7: (np.ones((0, 4)), 0, np.ones((0, 5)), np.ones((0, 3)))}
    with pytest.raises(DataError, match=r"Image 7: .*no regions"):
        mm.VisDialDataset(file, numbers, empty)[0]


def test_negatives_are_drawn_evenly_from_the_other_options_that_fit(tmp_path):
    rounds, drawn = dataset(written(tmp_path, [entry(0, 1)]), max_seq_len=15), []
    for epoch in range(1000):
        rounds.set_epoch(epoch)
        item = rounds[0]
        *context, answer = real_tokens(item)[:7]
        assert context == [101, 1, 2, 102, 10, 102] and item["question_limits"].tolist() == [4, 5]
        assert item["next_sentence_label"] == (answer != 21)
        drawn.append((answer, int((item["masked_tokens"][1:3] > -1).sum())))
    answers, masked = zip(*drawn)
    for answer, rate in {20: 0.25, 21: 0.5, 22: 0.25, 23: 0}.items():
        assert_rate(answers.count(answer), 1000, rate)
    assert_rate(sum(masked), 2000, 0.1)
    assert_equal(rounds[0], item)


def test_what_is_cut_is_counted_and_without_options_the_answer_is_true(tmp_path):
    file = written(tmp_path, [entry(0), {"question": 1, "answer": 1}])
    item = dataset(file, max_seq_len=8, max_regions=4, overflow="truncate", negative_prob=1)[1]
    assert real_tokens(item) == [101, 20, 102, 11, 11, 102, 21, 102]
    counts = [item[key] for key in ("tokens_dropped", "regions_dropped", "next_sentence_label")]
    assert counts == [5, 1, 0]


def test_test_mode_encodes_every_option_unmasked_and_pairs_relevance_by_image(tmp_path):
    last = [{"question": 2, "answer": 1}, {"question": 0, "answer_options": [2, 0]}]
    file = written(tmp_path, [entry(1, 2), entry(0)], last)
    scores = [(8, 2, [0.5, 1]), (7, 1, [0, 0, 1, 0.25])]
    records = [dict(zip(("image_id", "round_id", "gt_relevance"), each)) for each in scores]
    dense = write(tmp_path / "dense.json", json.dumps(records))
    batch = mm.visdial_collate(list(dataset(file, mode="test", dense=dense)))
    for option, text in enumerate(ANSWERS):
        expected = mm.encode_input([[1, 2], [11, 11], numbers(text)], 1, 101, 102, 103, 30, 25, 0)
        for key, row in zip(("tokens", "segments", "sep_indices"), expected):
            assert_equal(batch[key][0, option], row[0])
    assert (batch["masked_tokens"] == -1).all() and (batch["image_label"] < 1).all()
    assert batch["image_feat"].all() and batch["option_valid"].sum(dim=1).tolist() == [4, 4, 2]
    assert batch["input_mask"][2, 2:].sum(dim=1).tolist() == [1, 1]
    assert batch["gt_index"].tolist() == [2, 0, -1]
    assert batch["gt_relevance"].tolist() == [[0, 0, 1, 0.25], [0] * 4, [0.5, 1, 0, 0]]
    assert batch["has_relevance"].tolist() == [True, False, True]
    write(dense, json.dumps([{**records[0], "image_id": 9}]))
    with pytest.raises(DataError, match=r"dense\.json scores no round of .*visdial\.json"):
        dataset(file, mode="test", dense=dense)


@pytest.mark.parametrize("limit", [17, 20, 30])
def test_each_option_cuts_the_history_by_its_own_length(tmp_path, limit):
    file = written(tmp_path, [entry(0, 2), entry(1, 1), entry(2)])
    item = dataset(file, mode="test", max_seq_len=limit, overflow="truncate")[2]
    history = [[1, 2], [10], [22, 22], [11, 11], [21], [12]]
    keys = ("tokens", "segments", "sep_indices", "masked_tokens", "input_mask")
    for option, text in enumerate(ANSWERS):
        given = [*history, numbers(text)], 1, 101, 102, 103, limit, 25, 0
        *rows, start, end = mm.encode_input_with_mask(*given, overflow="truncate")
        for key, row in zip(keys, rows):
            assert_equal(item[key][option], row[0])
        assert item["question_limits"][option].tolist() == [start, end]


def test_a_round_has_its_own_image_in_any_order_and_masking_spoils_no_other(tmp_path):
    file = written(tmp_path, [entry(0), entry(1)], [entry(2)])
    features = {n: (np.full((5, 4), n), 5, np.ones((5, 5)), np.ones((5, 3))) for n in (7, 8)}
    settings = {"max_regions": 5, "region_mask_prob": 0.5}
    rounds = mm.VisDialDataset(file, numbers, features, rng=seeded(), **settings)
    for number in (0, 1, 2, 1, 1, 0):
        fresh = mm.VisDialDataset(file, numbers, features, rng=seeded(), **settings)[number]
        assert_equal(rounds[number], fresh)
        assert fresh["image_feat"].max() == fresh["image_id"]


def graphs_in(folder, question):
    files = {
        "parse_vocab.pkl": {"det": 0, "obj": 1},
        "question_adj_matrices/val/0.pkl": [[], question],
        "history_adj_matrices/val/0.pkl": [[], [(0, 1)]],
        "img_adj_matrices/7.pkl": [(np.array([1, 2]), 11)],
    }
    for name, content in files.items():
        write(folder / name, pickle.dumps(content))
    return mm.VisDialGraphs(folder, "val")


def test_graphs_are_read_masked_and_padded_and_a_filler_has_no_target(tmp_path):
    graphs = graphs_in(tmp_path, [((0, 1), "obj"), ((1, 2), "new")])
    stored = graphs.edges(0, 2, 7)
    assert stored["question_edge_attributes"].tolist() == [[0, 1, 0], [0, 0, 1]]
    assert stored["image_edge_attributes"].tolist() == [[0] * 11 + [1]]
    rounds = dataset(written(tmp_path, [entry(0), entry(1)]), graphs=graphs, mask_prob=0)
    batch = mm.visdial_collate(list(rounds), max_edges=3, batch_size=3)
    assert batch["question_edges"][1].tolist() == [[0, 1], [1, 2], [0, 0]]
    for kind, counts in {"question": [0, 2, 0], "history": [0, 1, 0], "image": [1, 1, 0]}.items():
        assert batch[f"{kind}_edges_valid"].sum(dim=1).tolist() == counts
    first = int(batch["masked_edge_nodes"][1, 0, 0])
    assert batch["masked_edge_labels"][1, 0] == first + 1
    assert batch["masked_edge_positions"][1, 0].tolist() == [8 + first, 9 + first]
    assert batch["question_edge_attributes"][1, first].tolist() == [0, 0, 1]
    for key in ("masked_tokens", "image_label", "next_sentence_label", "masked_edge_labels"):
        assert (batch[key][2] == -1).all()
    assert batch["input_mask"][2].sum() == batch["image_mask"][2].sum() == 1
    assert mm.visdial_collate([rounds[0]])["question_edges"].shape == (1, 0, 2)
    cut = mm.visdial_collate(list(rounds), max_edges=1, overflow="truncate")
    assert cut["question_edges_dropped"].tolist() == [[0], [1]]


def test_a_graph_that_is_missing_or_from_another_tokenizer_is_named(tmp_path):
    graphs = graphs_in(tmp_path, [((0, 3), "obj")])
    with pytest.raises(DataError, match=r"Round 2 of image 7 .* 2 tokens .* node 3"):
        dataset(written(tmp_path, [entry(0), entry(1)]), graphs=graphs)[1]
    with pytest.raises(DataError, match=r"0\.pkl has no valid graph for round 3"):
        graphs.edges(0, 3, 7)
    with pytest.raises(DataError, match=r"Cannot read .*8\.pkl"):
        graphs.edges(0, 1, 8)
