"""One rule for every limit: an error that names it, or with "truncate" a count of what was cut."""

import itertools
import json
import pickle

import numpy as np
import pytest
import torch
from torch.utils.data import DataLoader

from tests.helpers import write
from tests.multimodal import helpers
from tests.multimodal.helpers import seeded
from yolo_data import DataError, load_config
from yolo_data import multimodal as mm
from yolo_data.multimodal import synthetic
from yolo_data.multimodal.loader import SeededDataset

ROUNDS, REGIONS, HUB = 4, 6, "hub"


def numbers(text):
    return [int(word) for word in text.split()]


def write_dialog(folder):
    """The caption is made of the token 10, and the answer of round r of the token 10 + r."""
    answers = [f"{10 + number} " * (number % 3 + 1) for number in range(1, ROUNDS + 1)]
    rounds = [
        {"question": 0, "answer": number, "answer_options": [0, 1, 2, 3], "gt_index": number}
        for number in range(ROUNDS)
    ]
    dialogs = [{"image_id": 7, "caption": "10 10", "dialog": rounds}]
    data = {"questions": ["5 5"], "answers": answers, "dialogs": dialogs}
    return write(folder / "dialogs.json", json.dumps({"data": data}))


def graph_with_a_hub(rng, nodes):
    pairs = [pair for pair in itertools.permutations(range(nodes), 2) if rng.random() < 0.5]
    return pairs + [(nodes, node) for node in range(nodes)]


def write_graphs(folder, history, image, question=((0, 1),)):
    contents = {
        "parse_vocab": {"det": 0},
        "question_adj_matrices/val/0": [[(pair, "det") for pair in question]] * ROUNDS,
        "history_adj_matrices/val/0": history,
        "img_adj_matrices/7": [(pair, number % 12) for number, pair in enumerate(image)],
    }
    for name, content in contents.items():
        write(folder / f"{name}.pkl", pickle.dumps(content))
    return mm.VisDialGraphs(folder, "val")


def dialog(folder, tokenize=numbers, **options):
    """Region i has the feature i."""
    rows = np.arange(-1, REGIONS)[:, None] * np.ones(5)
    unmasked = {"mask_prob": 0, "region_mask_prob": 0, "rng": seeded()}
    features = {7: (rows, len(rows), rows, rows)}
    return mm.VisDialDataset(write_dialog(folder), tokenize, features, **unmasked, **options)


def cut_dialog(folder, **options):
    item = dialog(folder, mode="test", **options)[ROUNDS - 1]
    return int(item["tokens_dropped"].max() + item["regions_dropped"])


def cut_edges(folder, **options):
    graphs = write_graphs(folder, [[]] * ROUNDS, [(0, 1), (1, 2), (2, 3)])
    batch = mm.visdial_collate([dialog(folder, graphs=graphs)[0]], **options)
    return int(batch.get("image_edges_dropped", 0))


def cut_rounds(folder, **options):
    last = mm.read_visdial(write_dialog(folder), numbers, **options)[-1]
    return 2 * last.round_id - len(last.utterances)


def cut_image(folder, **options):
    rows = np.ones((7, 5))
    return 7 - mm.encode_image_input(rows, 7, rows, rows, **options)[2].sum()


def cut_captions(folder, **options):
    mapper = helpers.caption_mapper([helpers.encoded(np.zeros((2, 2), np.uint8))], **options)
    item = mapper({"captions": ["a b c", "a b c d"], "arr_id": 0, "cur_id": 0})
    return int(item["num_dropped"].sum()) if "num_dropped" in item else 0


def cut_texts(folder, **options):
    texts = {str(size): {"input_ids": [7] * size, "img_fname": "a"} for size in (2, 3)}
    return mm.TxtTokLmdb(helpers.write_texts(folder, texts), **options).num_dropped


def cut_stored_regions(folder, **options):
    helpers.write_npz_folder(folder, {"a.npz": helpers.detections(20, confident=15)})
    return mm.DetectFeatNpz(folder, **options).num_dropped


@pytest.mark.parametrize(
    ("cut", "limit", "size", "lost"),
    [
        (cut_dialog, "max_regions", 7, 1),
        (cut_dialog, "max_seq_len", 29, 3),
        (cut_dialog, "max_sep_len", 9, 3),
        (cut_dialog, "max_rounds", 5, 3),
        (cut_edges, "max_edges", 3, 1),
        (cut_rounds, "max_rounds", 5, 1),
        (cut_image, "max_regions", 7, 1),
        (cut_captions, "max_token_num", 4, 1),
        (cut_captions, "max_captions", 2, 1),
        (cut_texts, "max_txt_len", 3, 1),
        (cut_stored_regions, "max_bb", 15, 1),
    ],
)
def test_a_limit_allows_an_exact_fit_and_is_an_error_or_counts_past_it(
    tmp_path, cut, limit, size, lost
):
    assert cut(tmp_path / "fits", **{limit: size}) == 0
    with pytest.raises(DataError, match=rf"has {size} .* {limit} is {size - 1}\b.*'truncate'"):
        cut(tmp_path / "refused", **{limit: size - 1})
    assert cut(tmp_path / "cut", **{limit: size - 1}, overflow="truncate") == lost


def history_nodes(tokens, segments):
    """Name each node by its round. The SEPs of segment 1 end the caption and the answers."""
    ends = ((tokens == 102) & (segments == 1)).nonzero()[:-1, 0]  # The last is the candidate's.
    return [*(tokens[ends - 1] - 10).tolist(), HUB]


def surviving(stored, stored_hub, nodes):
    named = [[HUB if node == stored_hub else node for node in pair] for pair in stored]
    return [(number, pair) for number, pair in enumerate(named) if set(pair) <= set(nodes)]


@pytest.mark.parametrize("seed", range(24))
def test_edges_join_the_same_regions_and_rounds_after_a_cut(tmp_path, seed):
    rng = seeded(seed)
    image = graph_with_a_hub(rng, REGIONS)
    history = [graph_with_a_hub(rng, number + 1) for number in range(ROUNDS)]
    ranges = {"max_regions": (1, 10), "max_seq_len": (9, 32), "max_rounds": (2, 7)}
    limits = {name: int(rng.integers(*span)) for name, span in ranges.items()}
    graphs, mode = write_graphs(tmp_path, history, image), ["train", "test"][seed % 2]
    rounds = dialog(tmp_path, graphs=graphs, mode=mode, overflow="truncate", **limits)
    for number, item in enumerate(rounds):
        regions = [*item["image_feat"][item["image_mask"] == 1][1:, 0].tolist(), HUB]
        expected = surviving(image, REGIONS, regions)
        named = [[regions[node] for node in pair] for pair in item["image_edges"].tolist()]
        classes = item["image_edge_attributes"].argmax(dim=1).tolist()
        assert list(zip(classes, named)) == [(place % 12, pair) for place, pair in expected]

        for text in zip(*torch.atleast_2d(item["tokens"], item["segments"])):  # Each option.
            nodes = history_nodes(*text)
            named = [[nodes[node] for node in pair] for pair in item["history_edges"].tolist()]
            assert named == [pair for _, pair in surviving(history[number], number + 1, nodes)]

        for options in ({}, {"max_edges": 3, "overflow": "truncate"}):
            batch = mm.visdial_collate([item], batch_size=2, **options)
            for key, stored in {"image_edges": image, "history_edges": history[number]}.items():
                lost = len(stored) - int(batch[f"{key}_valid"].sum())
                assert batch[f"{key}_dropped"].tolist() == [[lost], [0]]


def test_a_last_node_that_is_no_hub_is_cut_as_any_other(tmp_path):
    graphs = write_graphs(tmp_path, [[]] * ROUNDS, [(0, 1), (1, REGIONS)])
    item = dialog(tmp_path, graphs=graphs, max_regions=4, overflow="truncate")[0]
    assert item["image_edges"].tolist() == [[0, 1]]


def test_a_question_graph_is_refused_with_word_pieces(tmp_path):
    graphs = write_graphs(tmp_path, [[]] * ROUNDS, [], question=[(0, 1), (2, 0), (2, 1)])
    assert len(dialog(tmp_path, graphs=graphs)[0]["question_edges"]) == 3
    with pytest.raises(DataError, match="2 words and 4 tokens"):
        dialog(tmp_path, lambda text: numbers(text) * 2, graphs=graphs)[0]


@pytest.mark.parametrize("form", ["npz", "all"])
def test_a_pipeline_cuts_regions_only_by_its_own_limit(tmp_path, form):
    images = {"a.npz": helpers.detections(120, confident=120)}
    if form == "npz":
        helpers.write_npz_folder(tmp_path, images)
    else:
        helpers.write_detections(tmp_path, images, form)
    for limit in (100, 130):
        cfg = load_config("multimodal-mrfr-image", ["multimodal.max_regions", limit])
        dataset, collate = mm.open_pipeline(cfg, tmp_path)
        batch = collate([dataset[0]])
        assert batch["attn_masks"].sum() == min(limit, 120) == 120 - batch["num_dropped"][0, 1]


def test_a_synthetic_database_maps_little_more_than_it_holds(tmp_path, monkeypatch):
    lmdb, sizes = pytest.importorskip("lmdb"), []
    try_put = synthetic._try_put

    def spied(lmdb, environment, key, value):
        sizes.append(environment.info()["map_size"])
        return try_put(lmdb, environment, key, value)

    monkeypatch.setattr(synthetic, "_try_put", spied)
    records = [(str(number), bytes([number]) * 900_000) for number in range(9)]
    synthetic._write_database(tmp_path / "db", records, {})
    assert max(sizes) < 3 * 9 * 900_000
    with lmdb.open(str(tmp_path / "db"), lock=False) as environment, environment.begin() as reading:
        assert [(key.decode(), value) for key, value in reading.cursor()] == records


@pytest.mark.filterwarnings("ignore:.*fork")
def test_persistent_workers_follow_set_epoch(tmp_path):
    helpers.write_npz_folder(tmp_path, {"a.npz": helpers.detections(60, confident=60)})
    dataset = mm.OnlyImgMrfrDataset(0.5, mm.DetectFeatNpz(tmp_path), rng=seeded())
    options = {"num_workers": 1, "persistent_workers": True, "multiprocessing_context": "fork"}
    loader, masks = DataLoader(dataset, None, **options), set()
    for epoch in range(3):
        dataset.set_epoch(epoch)
        (item,) = loader
        assert torch.equal(item[-1], dataset[0][-1])
        masks.add(tuple(item[-1].tolist()))
    assert len(masks) == 3


def test_a_dataset_without_a_generator_needs_no_shared_memory(monkeypatch):
    monkeypatch.setattr(torch.Tensor, "share_memory_", lambda tensor: pytest.fail("It is shared."))
    SeededDataset(None).set_epoch(1)
