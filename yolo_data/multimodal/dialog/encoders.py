"""A dialog model's partly masked inputs: tokens, an image's regions, and a question's edges."""

from __future__ import annotations

import copy
from typing import Any, NamedTuple, Sequence

import numpy as np
import torch

from yolo_data.errors import DataError
from yolo_data.layout.padding import pad_arrays
from yolo_data.multimodal.arguments import generator, overflow_error, probability, should_truncate
from yolo_data.support.arguments import whole_number
from yolo_data.support.wording import quoted

Utterances = Sequence[Sequence[int]]
_ZEROED_SHARE = 0.9  # The share of chosen regions that lose their features.


class Encoded(NamedTuple):
    """The arrays are int64, and (1, max_seq_len) but for `sep_indices`."""

    tokens: np.ndarray
    segments: np.ndarray
    sep_indices: np.ndarray  # (1, max_sep_len)
    masked_tokens: np.ndarray  # The true id where a token is masked, and otherwise -1.
    input_mask: np.ndarray


class TokenEncoder:
    """Joins the utterances of a dialog into one sequence for BERT, and masks some tokens."""

    def __init__(
        self,
        special_ids: tuple[int, int, int],
        max_seq_len: int,
        max_sep_len: int,
        mask_prob: float,
        overflow: str,
    ) -> None:
        self._cls, self._sep, self._mask = special_ids
        self.max_seq_len = whole_number("max_seq_len", max_seq_len, 1)
        self.max_sep_len = whole_number("max_sep_len", max_sep_len, 1)
        self.truncates = should_truncate(overflow)
        self._mask_prob = probability("mask_prob", mask_prob)

    def encode(
        self,
        utterances: Utterances,
        start_segment: int,
        rng: np.random.Generator,
        name: str,
        skipped: int = 0,
    ) -> Encoded:
        """Leave out the first `skipped` utterances, and as many more as truncation needs."""
        if start_segment not in (0, 1):
            raise DataError(f"start_segment must be 0 or 1, not {quoted(start_segment)}.")
        first = skipped + self.first_that_fits(utterances[skipped:], name)
        ids, seps = [self._cls], []
        for utterance in utterances[first:]:
            ids.extend(utterance)
            seps.append(len(ids))
            ids.append(self._sep)
        count, sep_positions = len(ids), np.array(seps)

        tokens, segments, masked, input_mask = np.zeros((4, 1, self.max_seq_len), np.int64)
        sep_indices = np.zeros((1, self.max_sep_len), np.int64)
        tokens[0, :count], input_mask[0, :count] = ids, 1
        sep_indices[0, : len(seps)] = sep_positions
        utterance_numbers = sep_positions.searchsorted(np.arange(count))
        segments[0, :count] = (utterance_numbers + (int(start_segment) + first)) & 1
        masked.fill(-1)
        if self._mask_prob:
            is_chosen = rng.random(count) < self._mask_prob
            is_chosen[0] = is_chosen[sep_positions] = False
            (chosen,) = is_chosen.nonzero()
            masked[0][chosen] = tokens[0][chosen]
            tokens[0][chosen] = self._mask
        return Encoded(tokens, segments, sep_indices, masked, input_mask)

    def first_that_fits(self, utterances: Utterances, name: str) -> int:
        count, length = len(utterances), sequence_length(utterances)
        if not count:
            raise DataError(f"{name} has no utterances.")
        first = 0
        while self.truncates and count > 2 and not self._fits(length, count):
            length -= len(utterances[first]) + 1
            first, count = first + 1, count - 1
        if self._fits(length, count):
            return first
        size, unit, key, limit = length, "tokens", "max_seq_len", self.max_seq_len
        if length <= limit:
            size, unit, key, limit = count, "utterances", "max_sep_len", self.max_sep_len
        if not self.truncates:
            raise overflow_error(name, size, unit, key, limit)
        raise DataError(
            f"{name} has {size} {unit} when cut to its question and answer, and {key} is {limit}."
        )

    def _fits(self, length: int, count: int) -> bool:
        return length <= self.max_seq_len and count <= self.max_sep_len


def sequence_length(utterances: Utterances) -> int:
    """Count the tokens, with CLS and each SEP."""
    return 1 + len(utterances) + sum(map(len, utterances))


def question_span(encoded: Encoded, utterances: Utterances) -> tuple[int, int]:
    """Return the half-open span of the last utterance but one, without its SEP."""
    end = int(encoded.sep_indices.max()) - len(utterances[-1]) - 1
    return end - len(utterances[-2]), end


def encode_input_with_mask(
    utterances: Utterances,
    start_segment: int,
    CLS: int,  # noqa: N803
    SEP: int,  # noqa: N803
    MASK: int,  # noqa: N803
    max_seq_len: int = 256,
    max_sep_len: int = 25,
    mask_prob: float = 0.2,
    get_q_limits: bool = True,
    *,
    rng: np.random.Generator | None = None,
    overflow: str = "error",
) -> tuple[Any, ...]:
    """Join CLS, and each utterance followed by SEP. Truncation drops the earliest utterances.

    Returns:
        `tokens, segments, sep_indices, masked_tokens, input_mask`, then the start and end of the
        question, which is the last utterance but one. Both are -1 without `get_q_limits`.
    """
    if get_q_limits and len(utterances) < 2:
        raise DataError(
            f"The dialog {list(utterances)} has too few utterances: {len(utterances)}. "
            "It needs a question and an answer, unless get_q_limits is false."
        )
    encoder = TokenEncoder((CLS, SEP, MASK), max_seq_len, max_sep_len, mask_prob, overflow)
    encoded = encoder.encode(utterances, start_segment, generator(rng), "The dialog")
    span = question_span(encoded, utterances) if get_q_limits else (-1, -1)
    return (*map(torch.from_numpy, encoded), *span)


def encode_input(
    utterances: Utterances,
    start_segment: int,
    CLS: int,  # noqa: N803
    SEP: int,  # noqa: N803
    MASK: int,  # noqa: N803
    max_seq_len: int = 256,
    max_sep_len: int = 25,
    mask_prob: float = 0.2,
    *,
    rng: np.random.Generator | None = None,
    overflow: str = "error",
) -> tuple[Any, ...]:
    """Return what `encode_input_with_mask` does, but for `input_mask`."""
    settings = CLS, SEP, MASK, max_seq_len, max_sep_len, mask_prob
    parts = encode_input_with_mask(utterances, start_segment, *settings, rng=rng, overflow=overflow)
    return (*parts[:4], *parts[5:])


def encode_image_input(
    features: np.ndarray,
    num_boxes: int,
    boxes: np.ndarray,
    image_target: np.ndarray,
    max_regions: int = 37,
    mask_prob: float = 0.15,
    *,
    rng: np.random.Generator | None = None,
    overflow: str = "error",
) -> tuple[torch.Tensor, ...]:
    """Pad (N, D), (N, 5) and (N, C) to `max_regions` rows. Row 0 is the whole image.

    `overflow="truncate"` keeps the first rows of an image that has more.

    Returns:
        `features, spatials, image_mask, image_target` as float32, and int64 `image_label`. That is
        1 on the regions to predict, of which there is always one, 0 on row 0, and otherwise -1.
    """
    rows = whole_number("max_regions", max_regions, 1)
    mask_prob, rng = probability("mask_prob", mask_prob), generator(rng)
    if not should_truncate(overflow) and int(num_boxes) > rows:
        raise overflow_error("The image", int(num_boxes), "rows of regions", "max_regions", rows)
    count = min(int(num_boxes), rows)
    if count < 1:
        raise DataError(f"The image has no regions: num_boxes is {num_boxes}.")
    padded = []
    for name, given in (("features", features), ("boxes", boxes), ("image_target", image_target)):
        array = np.asarray(given)
        if array.ndim != 2 or len(array) < count:
            raise DataError(f"num_boxes is {num_boxes}, and {name} has the shape {array.shape}.")
        padded.append(pad_arrays([array[:count]], (1, rows, array.shape[1]), dtype=np.float32)[0])

    # Given that a number is below `mask_prob`, it is below 0.9 of that with probability 0.9.
    randoms = rng.random(count)
    padded[0][:count][randoms < _ZEROED_SHARE * mask_prob] = 0
    labels = np.full(rows, -1, np.int64)
    labels[:count][randoms < mask_prob] = 1
    if count > 1:
        labels[rng.integers(1, count)] = 1
    labels[0] = 0
    is_real = np.zeros(rows, np.float32)
    is_real[:count] = 1
    return tuple(map(torch.from_numpy, (padded[0], padded[1], is_real, padded[2], labels)))


def question_edge_masking(
    question_edge_indices: Any,
    question_edge_attributes: Any,
    mask: Any,
    question_limits: Any,
    mask_prob: float = 0.4,
    max_len: int = 10,
    *,
    rng: np.random.Generator | None = None,
) -> tuple[Any, list[int], list[int], list[int], list[int], list[int]]:
    """Give up to `max_len` edges the last class, choosing among those with no masked token.

    Args:
        question_edge_indices: E pairs of nodes, counted from the question's first token.
        question_edge_attributes: E one-hot rows.
        mask: The `masked_tokens` of `encode_input`.
        question_limits: The question's start and end.

    Returns:
        A masked copy of the attributes, then lists of `max_len`: labels, first nodes, second
        nodes, and those nodes' positions in the sequence. Padding has the label -1 and repeats the
        last edge. If no edge can be chosen, it joins node 0 to the node one past the question.
        That is VD-GR's hub, so a graph without a hub needs one spare row.
    """
    mask_prob, rng = probability("mask_prob", mask_prob), generator(rng)
    max_len = whole_number("max_len", max_len, 1)
    start, end = map(int, _array(question_limits).ravel().tolist())
    pairs, classes = _checked_edges(question_edge_indices, question_edge_attributes)
    tokens = _array(mask).ravel()
    if not 0 <= start <= end <= len(tokens):
        raise DataError(f"question_limits are {start} and {end}, in a mask of {len(tokens)}.")

    is_free = np.ones(end - start + 1, bool)  # The last stands for every node without a token.
    is_free[:-1] = tokens[start:end] < 0
    free_ends = is_free.take(pairs, mode="clip")
    (eligible,) = (free_ends[:, 0] & free_ends[:, 1]).nonzero()
    chosen = eligible[rng.random(len(eligible)) < mask_prob][:max_len]
    chosen = chosen if len(chosen) else eligible[:1]

    labels = classes[chosen].tolist() + [-1] * (max_len - len(chosen))
    firsts, seconds = pairs[chosen].T.tolist() if len(chosen) else ([0], [end - start])
    firsts += firsts[-1:] * (max_len - len(firsts))
    seconds += seconds[-1:] * (max_len - len(seconds))
    positions = [node + start for node in firsts], [node + start for node in seconds]
    return (_masked_copy(question_edge_attributes, chosen), labels, firsts, seconds, *positions)


def _array(values: Any) -> np.ndarray:
    if isinstance(values, torch.Tensor):
        return (values.float() if values.is_floating_point() else values).numpy(force=True)
    if isinstance(values, (list, tuple)) and values and isinstance(values[0], torch.Tensor):
        return _array(torch.stack(tuple(values)))
    return np.asarray(values)


def _checked_edges(indices: Any, attributes: Any) -> tuple[np.ndarray, np.ndarray]:
    """Return (E, 2) int64 nodes and (E,) classes."""
    if not len(indices) and not len(attributes):
        return np.zeros((0, 2), np.int64), np.zeros(0, np.int64)
    if isinstance(attributes, (list, tuple)):
        for edge, row in enumerate(attributes):
            if len(row) != len(attributes[0]):
                raise DataError(f"Edge {edge} has {len(row)} classes, not {len(attributes[0])}.")
    nodes, rows = _array(indices), _array(attributes)
    if rows.ndim != 2 or not rows.shape[1] or nodes.shape != (len(rows), 2):
        raise DataError(f"Expected (E, 2) nodes and (E, A) rows, not {nodes.shape}, {rows.shape}.")
    classes = rows.argmax(axis=1)
    is_wrong = rows != (classes[:, None] == np.arange(rows.shape[1]))
    if np.count_nonzero(is_wrong):
        edge = int(is_wrong.any(axis=1).argmax())
        raise DataError(f"The attributes of edge {edge} are not one-hot: {rows[edge].tolist()}.")
    pairs = nodes.astype(np.int64)
    is_wrong = np.abs(pairs) != nodes
    if np.count_nonzero(is_wrong):
        edge = int(is_wrong.any(axis=1).argmax())
        raise DataError(f"Edge {edge} joins {nodes[edge].tolist()}. Nodes count from 0.")
    return pairs, classes


def _masked_copy(attributes: Any, chosen: np.ndarray) -> Any:
    if isinstance(attributes, (list, tuple)):
        rows = [_copy(row) for row in attributes]
        for edge in chosen.tolist():
            rows[edge] = _last_class(rows[edge])
        return type(attributes)(rows)
    masked = _copy(attributes)
    if len(chosen):
        masked[chosen] = 0
        masked[chosen, -1] = 1
    return masked


def _copy(values: Any) -> Any:
    return values.clone() if isinstance(values, torch.Tensor) else copy.copy(values)


def _last_class(row: Any) -> Any:
    if isinstance(row, (list, tuple)):
        return type(row)(type(value)(number == len(row)) for number, value in enumerate(row, 1))
    row[:-1], row[-1] = 0, 1
    return row
