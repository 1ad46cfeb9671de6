"""VisDial v1.0 files, as one record for each round."""

from __future__ import annotations

from array import array
from typing import Any, Callable, Iterable, NamedTuple, Sequence

from yolo_data.errors import DataError
from yolo_data.multimodal.arguments import overflow_error, should_truncate
from yolo_data.multimodal.stores.formats import read_json
from yolo_data.redaction import redacted_cause
from yolo_data.storage.paths import StrPath
from yolo_data.support.arguments import whole_number
from yolo_data.support.log import progress_bar
from yolo_data.support.wording import quoted

Tokenize = Callable[[str], Sequence[int]]
_ABSENT = -1


class Round(NamedTuple):
    """Texts are lists of token ids. What the file lacks is None."""

    image_id: int
    round_id: int  # From 1.
    utterances: list[list[int]]  # The caption, earlier questions and answers, and the question.
    start_segment: int
    answer: list[int] | None
    answer_options: list[list[int]] | None
    gt_index: int | None


def read_visdial(
    path: StrPath, tokenize: Tokenize, *, max_rounds: int = 11, overflow: str = "error"
) -> Sequence[Round]:
    """Read every round of a VisDial file. `tokenize` turns a text into ids, without CLS or SEP.

    `max_rounds` counts the caption as a round. From that round on, `overflow="truncate"` cuts the
    history so that with an answer it has that many rounds.
    """
    return Rounds(path, tokenize, max_rounds, overflow)


class _Lists:
    """Many short lists in one buffer, which pickles quickly and which forked workers share."""

    def __init__(self) -> None:
        self._values, self._edges = array("i"), array("q", [0])

    def add(self, values: Iterable[int]) -> int:
        self._values.extend(values)
        self._edges.append(len(self._values))
        return len(self._edges) - 2

    def length(self, number: int) -> int:
        return self._edges[number + 1] - self._edges[number]

    def __getitem__(self, number: int) -> list[int]:
        return self._values[self._edges[number] : self._edges[number + 1]].tolist()


class Rounds(Sequence[Round]):
    """Each text is tokenised once, as the file is read, so `tokenize` need not pickle."""

    def __init__(self, path: StrPath, tokenize: Tokenize, max_rounds: int, overflow: str) -> None:
        self._max_rounds = whole_number("max_rounds", max_rounds, 1)
        truncates = should_truncate(overflow)
        self._texts, self._options = _Lists(), _Lists()
        self._turns = _Lists()  # A dialog's caption, questions and answers, as rows of `_texts`.
        self._image_ids: list[int] = []
        self._dialogs, self._round_ids, self._gt_indices = array("i"), array("i"), array("i")
        self._question_words = array("i")
        data = read_json(path).get("data")
        keys = ("questions", "answers", "dialogs")
        if not isinstance(data, dict) or not all(isinstance(data.get(key), list) for key in keys):
            raise DataError(f"{path} should hold lists under data.{', data.'.join(keys)}.")
        rows = _TextRows(data, tokenize, self._texts)
        with progress_bar("Tokenising", len(data["dialogs"]), " dialogs") as bar:
            for number, dialog in enumerate(data["dialogs"]):
                name = f"{path}: dialog {number}"
                self._add(dialog, rows, name)
                if not truncates and (count := len(dialog["dialog"]) + 1) > self._max_rounds:
                    unit = "rounds with its caption"
                    raise overflow_error(name, count, unit, "max_rounds", self._max_rounds)
                bar.update()

    def __len__(self) -> int:
        return len(self._dialogs)

    def __getitem__(self, index: Any) -> Any:
        chosen = range(len(self))[index]
        if isinstance(chosen, range):
            return [self[number] for number in chosen]
        dialog, round_id = self.dialog_and_round(chosen)
        *history, answer = self._turns[dialog][: 2 * round_id + 1]
        is_cut, gt_index = round_id >= self._max_rounds, self._gt_indices[chosen]
        return Round(
            image_id=self._image_ids[dialog],
            round_id=round_id,
            utterances=[self._texts[row] for row in history[1 - 2 * self._max_rounds :]],
            start_segment=0 if is_cut else 1,
            answer=None if answer == _ABSENT else self._texts[answer],
            answer_options=[self._texts[row] for row in self._options[chosen]] or None,
            gt_index=None if gt_index == _ABSENT else gt_index,
        )

    def dialog_and_round(self, index: int) -> tuple[int, int]:
        """Return the dialog's number in the file, from 0, and the round's in the dialog, from 1."""
        return self._dialogs[index], self._round_ids[index]

    def key(self, index: int) -> tuple[int, int]:
        """Return the image id and the round id, by which dense annotations name a round."""
        return self._image_ids[self._dialogs[index]], self._round_ids[index]

    def has_answer(self, index: int) -> bool:
        dialog, round_id = self.dialog_and_round(index)
        return self._turns[dialog][2 * round_id] != _ABSENT

    def option_count(self, index: int) -> int:
        return self._options.length(index)

    def tokens_cut(self, index: int) -> int:
        """Count the tokens that `max_rounds` cut from the history, with their SEPs."""
        dialog, round_id = self.dialog_and_round(index)
        history = self._turns[dialog][: 2 * round_id]
        return sum(self._texts.length(row) + 1 for row in history[: 1 - 2 * self._max_rounds])

    def question_words(self, index: int) -> int:
        return self._question_words[index]

    def _add(self, dialog: Any, rows: _TextRows, name: str) -> None:
        subject = name
        try:
            subject = name = f"{name} (image {dialog['image_id']})"
            if not isinstance(dialog["image_id"], int):
                raise DataError(f"image_id is {dialog['image_id']!r}, not a whole number")
            turns = [rows.of_text(dialog["caption"])]
            for round_id, entry in enumerate(dialog["dialog"], 1):
                subject = f"{name}, round {round_id}"
                if turns[-1] == _ABSENT:
                    raise DataError("the round before it has no answer")
                turns += rows.of("questions", [entry["question"]])
                answer, options = entry.get("answer"), entry.get("answer_options") or []
                turns += [_ABSENT] if answer is None else rows.of("answers", [answer])
                gt_index = entry.get("gt_index")
                if gt_index is not None and options and gt_index not in range(len(options)):
                    raise DataError(f"gt_index is {gt_index!r}, among {len(options)} options")
                self._options.add(rows.of("answers", options))
                self._gt_indices.append(_ABSENT if gt_index is None else gt_index)
                self._dialogs.append(len(self._image_ids))
                self._round_ids.append(round_id)
                self._question_words.append(rows.words_in_question(entry["question"]))
        except KeyError as error:
            raise DataError(f"{subject} has no {error}.") from None
        except (DataError, TypeError, AttributeError) as error:
            problem = f"{subject}: {error}."
            raise DataError(problem) from redacted_cause(error)
        self._turns.add(turns)
        self._image_ids.append(dialog["image_id"])


class _TextRows:
    """Tokenises a question or an answer when a round first uses it."""

    def __init__(self, data: dict[str, Any], tokenize: Tokenize, texts: _Lists) -> None:
        self._data, self._tokenize, self._texts = data, tokenize, texts
        self._known: dict[str, dict[int, int]] = {"questions": {}, "answers": {}}

    def of(self, kind: str, indices: Sequence[int]) -> list[int]:
        known, texts = self._known[kind], self._data[kind]
        for index in set(indices).difference(known):
            if not isinstance(index, int) or not 0 <= index < len(texts):
                raise DataError(f"{index!r} is not an index into the {len(texts)} {kind}")
            known[index] = self.of_text(texts[index])
        return list(map(known.__getitem__, indices))

    def words_in_question(self, index: int) -> int:
        return len(self._data["questions"][index].split())

    def of_text(self, text: Any) -> int:
        if not isinstance(text, str):
            raise DataError(f"{text!r} is not text")
        ids = self._tokenize(text)
        try:
            return self._texts.add(iter(ids))
        except TypeError:
            raise DataError(f"tokenize must return a list of ids, not {quoted(ids)}") from None


def read_relevance(path: StrPath) -> dict[tuple[int, int], list[float]]:
    """Read dense annotations, by image id and round id. Their order in the file means nothing."""
    relevance = {}
    for number, record in enumerate(read_json(path, list)):
        try:
            scores = [float(score) for score in record["gt_relevance"]]
            relevance[record["image_id"], record["round_id"]] = scores
        except (KeyError, TypeError, ValueError):
            raise DataError(
                f"{path}: record {number} needs image_id, round_id, and numbers in gt_relevance."
            ) from None
    return relevance
