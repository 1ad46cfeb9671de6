"""From a row of a table to an image tensor and tokens."""

from __future__ import annotations

import copy
from itertools import compress
from typing import Any, Mapping, Sequence

import numpy as np
import torch
from torch.utils.data import Dataset

from yolo_data.errors import DataError
from yolo_data.multimodal import checks
from yolo_data.multimodal.captions import images
from yolo_data.multimodal.captions.tables import Tables, check_captions
from yolo_data.multimodal.tensors import stack_padded, tensor_from
from yolo_data.multimodal.tokenizers import load_tokenizer
from yolo_data.redaction import redacted_cause
from yolo_data.support.arguments import whole_number
from yolo_data.support.fingerprint import fingerprint_of_items
from yolo_data.support.wording import quoted


class VLPreDatasetMapper:
    """Adds `width`, `height`, `image` and `tokens` to a copy of a dict from `read_caption_dicts`.

    Args:
        is_train, device: Stored, and unused. Outputs stay on the CPU.
        dataset_name: For messages.
        tfm_gens: Functions from (H, W, C) arrays to such arrays, applied in order.
        image_format: A Pillow mode, `"BGR"`, `"YUV-BT.601"`, or None for the file's own.
        tokenizer: From Hugging Face. Each caption is padded to `max_token_num`.
        arrows: A list of Arrow tables or of their files.
        max_captions: Fixes the number of rows of tokens, and adds `caption_valid`.
        overflow: `"truncate"` keeps the first captions, and lets the tokenizer cut each. It adds
            `num_dropped`: the captions that were lost, and the tokens that the others lost.
    """

    get_image = staticmethod(images.get_image)

    def __init__(
        self,
        is_train: bool = True,
        dataset_name: str | None = None,
        *,
        tfm_gens: Sequence[images.Transform],
        image_format: str | None,
        tokenizer: Any = None,
        max_token_num: int | None = None,
        device: Any = None,
        arrows: Sequence[Any] | None = None,
        max_captions: int | None = None,
        overflow: str = "error",
    ) -> None:
        if not callable(tokenizer):
            raise DataError(f"tokenizer must be a Hugging Face tokenizer, not {quoted(tokenizer)}.")
        self.is_train, self.dataset_name, self.device = is_train, dataset_name, device
        self.tfm_gens, self.image_format = list(tfm_gens), images.checked_format(image_format)
        self.tokenizer = tokenizer
        self.max_token_num = whole_number("max_token_num", max_token_num, 1)
        self._max_captions = checks.optional_limit("max_captions", max_captions)
        self._truncates = checks.truncates(overflow)
        self._tables = Tables(arrows, dataset_name)

    @classmethod
    def from_config(
        cls, cfg: Mapping[str, Any], is_train: bool = True, dataset_name: str | None = None
    ) -> dict[str, Any]:
        """Return the first seven arguments, from X-Decoder's nested dicts."""
        name = images.setting(cfg, "MODEL.TEXT.TOKENIZER")
        return {
            "is_train": is_train,
            "dataset_name": dataset_name,
            "tfm_gens": images.build_transform_gen(cfg, is_train),
            "image_format": images.setting(cfg, "INPUT.FORMAT"),
            "tokenizer": load_tokenizer(name, cfg["MODEL"]["TEXT"].get("PRETRAINED_TOKENIZER")),
            "max_token_num": images.setting(cfg, "MODEL.TEXT.CONTEXT_LENGTH"),
            "device": cfg.get("device"),
        }

    def __call__(self, dataset_dict: Mapping[str, Any]) -> dict[str, Any]:
        item = copy.deepcopy(dict(dataset_dict))
        encoded = self._tables.image(item["arr_id"], item["cur_id"])
        place = f"The image in row {item['cur_id']} of {self._tables.name(item['arr_id'])}"
        check_captions(item.get("captions"), place)
        try:
            pixels = images.upright_pixels(self.get_image(encoded), self.image_format)
        except Exception as error:  # Each of Pillow's formats fails in its own way.
            problem = f"{place} cannot be decoded: {error}."
            raise DataError(problem) from redacted_cause(error)
        for key, size in (("width", pixels.shape[1]), ("height", pixels.shape[0])):
            if item.setdefault(key, size) != size:
                raise DataError(f"{place} has the {key} {size}, and its dict says {item[key]!r}.")
        for transform in self.tfm_gens:
            pixels = transform(pixels)
        item["image"] = tensor_from(np.atleast_3d(pixels).transpose(2, 0, 1))
        item.update(self._text(item["captions"], place))
        return item

    def _text(self, captions: Sequence[str], place: str) -> dict[str, Any]:
        rows = self._max_captions or len(captions)
        if len(captions) > rows and not self._truncates:
            raise checks.overflow_error(place, len(captions), "captions", "max_captions", rows)
        kept, width = captions[:rows], self.max_token_num
        encoded = self._tokenized(kept, width)
        tokens = {
            key: stack_padded([encoded[key].long()], (1, rows, width))[0]
            for key in ("input_ids", "attention_mask")
        }
        text = {"captions": kept, "tokens": tokens}
        if self._max_captions:
            text["caption_valid"] = torch.arange(rows) < len(kept)
        excess = self._tokens_past_the_limit(kept, encoded["attention_mask"])
        if self._truncates:
            text["num_dropped"] = torch.tensor([len(captions) - len(kept), sum(excess)])
        elif any(excess):
            longest, unit = width + max(excess), "tokens in a caption"
            raise checks.overflow_error(place, longest, unit, "max_token_num", width)
        return text

    def _tokens_past_the_limit(self, captions: Sequence[str], mask: torch.Tensor) -> list[int]:
        """A tokenizer does not say what it cut, so those that fill their row go through again."""
        full = list(compress(captions, mask.bool().all(dim=1).tolist()))
        if not full:
            return []
        room = self.max_token_num + max(len(text.encode()) for text in full)  # A token a byte.
        lengths = self._tokenized(full, room)["attention_mask"].sum(dim=1).tolist()
        return [int(length) - self.max_token_num for length in lengths]

    def _tokenized(self, texts: Sequence[str], width: int) -> Any:
        options = {"padding": "max_length", "truncation": True, "return_tensors": "pt"}
        return self.tokenizer(list(texts), max_length=width, **options)


class CaptionDataset(Dataset[Any]):
    """Applies a mapper to each of `dicts`, which come from `read_caption_dicts`."""

    def __init__(self, dicts: Sequence[Mapping[str, Any]], mapper: VLPreDatasetMapper) -> None:
        self.dicts, self.mapper = dicts, mapper

    def __len__(self) -> int:
        return len(self.dicts)

    @property
    def fingerprint(self) -> str:
        return fingerprint_of_items(
            (str(own.get("image_id")), *own.get("captions", ())) for own in self.dicts
        )

    def __getitem__(self, index: int) -> dict[str, Any]:
        return self.mapper(self.dicts[index])
