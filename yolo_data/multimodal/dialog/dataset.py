"""VisDial's rounds with their images, encoded for a model and stacked into batches."""

from __future__ import annotations

from array import array
from typing import Any, Mapping, Sequence

import numpy as np
import torch

from yolo_data.errors import DataError
from yolo_data.layout.padding import pad_arrays
from yolo_data.multimodal.arguments import check_fit, optional_limit, probability, should_truncate
from yolo_data.multimodal.collate import VarLengthCollate
from yolo_data.multimodal.dialog.encoders import (
    TokenEncoder,
    encode_image_input,
    question_edge_masking,
    question_span,
    sequence_length,
)
from yolo_data.multimodal.dialog.rounds import Round, Rounds, Tokenize, read_relevance
from yolo_data.multimodal.loader import SeededDataset
from yolo_data.multimodal.stores.visdial import VisDialGraphs
from yolo_data.storage.paths import StrPath
from yolo_data.support.arguments import checked_mode, whole_number
from yolo_data.support.fingerprint import fingerprint_of_items

_IMAGE_KEYS = ("image_feat", "image_loc", "image_mask", "image_target", "image_label")
_LABELS = ("masked_tokens", "image_label", "next_sentence_label", "gt_index", "masked_edge_labels")


class VisDialDataset(SeededDataset):
    """A dict of tensors for each round. Only the edges of `graphs` vary in shape.

    Args:
        path, tokenize, max_rounds: As for `read_visdial`.
        features: A `VisDialFeatures`, or any mapping like it.
        mode: `"train"` takes the rounds with an answer, and masks. `"test"` takes those with
            options, encodes every option, and masks nothing.
        special_ids: CLS, SEP and MASK. The default is BERT's.
        negative_prob: How often training swaps the answer for another option that fits.
        dense: A file of dense annotations, for test mode.
        graphs: Adds the round's edges, and in train mode masks the question's.
        overflow: `"truncate"` drops the earliest utterances and the last regions, with their edges.
    """

    _latest_image: tuple[int, Any] | None = None  # Its id and its features.

    def __init__(
        self,
        path: StrPath,
        tokenize: Tokenize,
        features: Any,
        *,
        mode: str = "train",
        special_ids: tuple[int, int, int] = (101, 102, 103),
        max_rounds: int = 11,
        max_seq_len: int = 256,
        max_sep_len: int = 25,
        max_regions: int = 37,
        mask_prob: float = 0.1,
        region_mask_prob: float = 0.15,
        negative_prob: float = 0.5,
        dense: StrPath | None = None,
        graphs: VisDialGraphs | None = None,
        rng: np.random.Generator | None = None,
        overflow: str = "error",
    ) -> None:
        super().__init__(rng)
        mode = checked_mode(mode)
        if dense is not None and mode == "train":
            raise DataError("Dense annotations score every option, so they need mode='test'.")
        self._trains, self._path = mode == "train", path
        mask_prob = probability("mask_prob", mask_prob)
        self._region_mask_prob = probability("region_mask_prob", region_mask_prob)
        if not self._trains:
            mask_prob = self._region_mask_prob = 0.0
        self._encoder = TokenEncoder(special_ids, max_seq_len, max_sep_len, mask_prob, overflow)
        self._negative_prob = probability("negative_prob", negative_prob)
        self._max_regions = whole_number("max_regions", max_regions, 1)
        self._features, self._graphs, self._overflow = features, graphs, overflow
        self._relevance = None if dense is None else read_relevance(dense)
        self._rounds = rounds = Rounds(path, tokenize, max_rounds, overflow)
        is_usable = rounds.has_answer if self._trains else rounds.option_count
        self._usable = array("q", filter(is_usable, range(len(rounds))))
        if not self._usable:
            needed = "an answer" if self._trains else "answer_options"
            raise DataError(f"No round in {path} has {needed}, which mode {mode!r} needs.")
        self._max_options = max(map(rounds.option_count, self._usable))
        if self._relevance is not None and not any(
            rounds.key(number) in self._relevance for number in self._usable
        ):
            raise DataError(f"{dense} scores no round of {path}. Is it for another split?")

    def __len__(self) -> int:
        return len(self._usable)

    @property
    def fingerprint(self) -> str:
        return fingerprint_of_items(map(self._rounds.key, self._usable))

    def __getitem__(self, index: int) -> dict[str, torch.Tensor]:
        number = self._usable[index]
        record, rng = self._rounds[number], self._rng_for(number)
        name = f"Round {record.round_id} of image {record.image_id} in {self._path}"
        if self._trains:
            item = self._one_answer(record, rng, name)
        else:
            item = self._all_options(record, rng, name)
        item.update(self._image(record, rng), image_id=record.image_id, round_id=record.round_id)
        if tokens_cut := self._rounds.tokens_cut(number):
            item["tokens_dropped"] += np.where(item.get("option_valid", True), tokens_cut, 0)
        if self._graphs is not None:
            dialog, _ = self._rounds.dialog_and_round(number)
            item.update(self._graphs.edges(dialog, record.round_id, record.image_id))
            if self._encoder.truncates:
                item.update(_cut_graphs(item, record.round_id))
            tokens, words = len(record.utterances[-1]), self._rounds.question_words(number)
            _check_question_graph(item["question_edges"], tokens, words, name)
            if self._trains:
                item.update(_masked_question_edges(item, rng))
        return {key: torch.as_tensor(value) for key, value in item.items()}

    def _encoded(
        self,
        record: Round,
        answer: list[int],
        rng: np.random.Generator,
        name: str,
        skipped: int = 0,
    ) -> dict[str, Any]:
        utterances = [*record.utterances, answer]
        encoded = self._encoder.encode(utterances, record.start_segment, rng, name, skipped)
        return {
            **{key: rows[0] for key, rows in zip(encoded._fields, encoded)},
            "question_limits": np.array(question_span(encoded, utterances)),
            "tokens_dropped": np.array(sequence_length(utterances) - encoded.input_mask.sum()),
        }

    def _one_answer(self, record: Round, rng: np.random.Generator, name: str) -> dict[str, Any]:
        answer, others = record.answer or [], []
        if rng.random() < self._negative_prob:
            kept = record.utterances[-1:] if self._encoder.truncates else record.utterances
            longest = self._encoder.max_seq_len - sequence_length([*kept, []])
            options = record.answer_options or []
            others = [option for option in options if len(option) <= longest and option != answer]
        answer = others[rng.integers(len(others))] if others else answer
        item = self._encoded(record, answer, rng, name)
        return {**item, "next_sentence_label": 1 if others else 0}

    def _all_options(self, record: Round, rng: np.random.Generator, name: str) -> dict[str, Any]:
        options = record.answer_options or []
        # Nothing is masked, so options of one length differ only in their own tokens.
        by_length = {len(option): option for option in options}
        skipped = 0
        if self._graphs is not None:  # They share one graph, so all must keep the same history.
            longest = by_length[max(by_length)]
            skipped = self._encoder.first_that_fits([*record.utterances, longest], name)
        encoded = [self._encoded(record, each, rng, name, skipped) for each in by_length.values()]
        number_of = {length: number for number, length in enumerate(by_length)}
        numbers = [number_of[len(option)] for option in options]
        numbers += [len(encoded)] * (self._max_options - len(options))  # The row of padding.
        item: dict[str, Any] = {
            key: pad_arrays(
                [each[key] for each in encoded],
                (len(encoded) + 1, *first.shape),
                fill=-1 if key == "masked_tokens" else 0,
            )[numbers]
            for key, first in encoded[0].items()
        }
        starts = item["question_limits"][:, 1] + 1  # After the question's SEP.
        for tokens, start, option in zip(item["tokens"], starts.tolist(), options):
            tokens[start : start + len(option)] = option
        item["option_valid"] = np.arange(self._max_options) < len(options)
        item["gt_index"] = -1 if record.gt_index is None else record.gt_index
        if self._relevance is not None:
            scores = self._relevance.get((record.image_id, record.round_id))
            if scores is not None and len(scores) != len(options):
                raise DataError(f"{name} has {len(options)} options and {len(scores)} relevances.")
            row = np.array(scores or [], np.float32)
            item["gt_relevance"] = pad_arrays([row], (1, self._max_options))[0]
            item["has_relevance"] = scores is not None
        return item

    def _image(self, record: Round, rng: np.random.Generator) -> dict[str, Any]:
        latest = self._latest_image  # A dialog's rounds follow each other, and share their image.
        if latest is None or latest[0] != record.image_id:
            latest = self._latest_image = record.image_id, self._features[record.image_id]
        features, count, boxes, classes = latest[1]
        settings = self._max_regions, self._region_mask_prob
        try:
            encoded = encode_image_input(
                features, count, boxes, classes, *settings, rng=rng, overflow=self._overflow
            )
        except DataError as error:
            raise DataError(f"Image {record.image_id}: {error}") from None
        item: dict[str, Any] = dict(zip(_IMAGE_KEYS, encoded))
        if not self._trains:
            item["image_label"][1:] = -1  # The encoder always labels one region.
        return {**item, "regions_dropped": max(int(count) - self._max_regions, 0)}


def _cut_graphs(item: dict[str, Any], round_id: int) -> dict[str, np.ndarray]:
    """Keep the edges between the regions and between the rounds that truncation has left.

    Image node `i` is row `i + 1`, since row 0 is the whole image. History node 0 is the caption,
    and node `i` ends with the answer of round `i`. After its last node, a graph may have a hub,
    which is joined to all the others.
    """
    edges = item["image_edges"]
    is_kept = np.ones(len(edges), bool)
    if item["regions_dropped"]:
        new_hub = int(item["image_mask"].sum()) - 1
        old_hub = new_hub + item["regions_dropped"]
        neighbours = edges[(edges == old_hub).any(axis=1)]
        is_hub = (edges == old_hub) & np.isin(np.arange(old_hub), neighbours).all()
        is_kept = ((edges < new_hub) | is_hub).all(axis=1)
        edges = np.where(is_hub, new_hub, edges)
    kept_utterances = np.count_nonzero(np.atleast_2d(item["sep_indices"])[0])
    utterances_cut = 2 * round_id + 1 - int(kept_utterances)
    nodes_cut = (utterances_cut + 1) // 2
    is_history_kept = item["history_edges"].min(axis=1) >= nodes_cut
    # Each count has the shape (1,), as the collate's count of the edges past `max_edges` has.
    return {
        "image_edges": edges[is_kept],
        "image_edge_attributes": item["image_edge_attributes"][is_kept],
        "image_edges_dropped": np.sum(~is_kept, keepdims=True),
        "image_edge_attributes_dropped": np.sum(~is_kept, keepdims=True),
        "history_edges": item["history_edges"][is_history_kept] - nodes_cut,
        "history_edges_dropped": np.sum(~is_history_kept, keepdims=True),
    }


def _check_question_graph(edges: np.ndarray, tokens: int, words: int, name: str) -> None:
    """The nodes are whole words and a hub, so with word pieces edges would join wrong tokens."""
    last_node = int(edges.max(initial=-1))
    is_for_other_tokens = len(edges) > 0 and tokens != words and last_node != tokens
    if last_node > tokens or is_for_other_tokens:
        raise DataError(
            f"{name} has {words} words and {tokens} tokens in its question, and its graph ends at "
            f"node {last_node}. VD-GR's graphs need a tokenize that gives one id for each piece "
            "between spaces."
        )


def _masked_question_edges(item: dict[str, Any], rng: np.random.Generator) -> dict[str, Any]:
    given = item["question_edge_attributes"], item["masked_tokens"], item["question_limits"]
    attributes, labels, *ends = question_edge_masking(item["question_edges"], *given, rng=rng)
    return {
        "question_edge_attributes": attributes,
        "masked_edge_labels": labels,
        "masked_edge_nodes": list(zip(*ends[:2])),
        "masked_edge_positions": list(zip(*ends[2:])),
    }


def visdial_collate(
    inputs: Sequence[Mapping[str, torch.Tensor]],
    *,
    max_edges: int | None = None,
    batch_size: int | None = None,
    overflow: str = "error",
) -> dict[str, torch.Tensor]:
    """Stack rounds, and pad their graphs to `max_edges`, or to the largest of each kind.

    `batch_size` appends fillers, and adds `sample_valid`. A filler's labels are all -1.
    """
    max_edges = optional_limit("max_edges", max_edges)
    keys = list(inputs[0]) if len(inputs) else []
    limits = {
        key: (max_edges or max(len(item[key]) for item in inputs),)
        for key in keys
        if key.endswith(("_edges", "_edge_attributes"))
    }
    if max_edges and not should_truncate(overflow):
        for key in limits:
            check_fit(np.array([len(item[key]) for item in inputs]), key, "max_edges", max_edges)
    collate = VarLengthCollate(max_shape=limits, batch_size=batch_size, overflow=overflow)
    # The dataset counts the edges of nodes that it cut. Those past `max_edges` are added to that.
    counts = {f"{key}_dropped": f"{key}_dropped_with_nodes" for key in limits}
    renamed = [{counts.get(key, key): value for key, value in item.items()} for item in inputs]
    batch: dict[str, torch.Tensor] = collate(renamed)
    for total, with_nodes in counts.items():
        if with_nodes in batch:
            batch[total] = batch.pop(with_nodes) + batch.get(total, 0)
    for key in _LABELS:
        if key in batch:
            batch[key][len(inputs) :] = -1
    for key in ("input_mask", "image_mask"):
        batch[key][..., 0] = 1  # Softmax over a filler or a spare option would otherwise give NaN.
    return batch
