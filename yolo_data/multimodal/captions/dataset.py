"""From the rows of Arrow tables to batches of images and tokens."""

from __future__ import annotations

import copy
from itertools import compress
from typing import Any, Mapping, Sequence

import numpy as np
import torch
from torch.utils.data import Dataset

from yolo_data.errors import DataError
from yolo_data.layout.padding import length_mask, pad_rows
from yolo_data.multimodal import arguments
from yolo_data.multimodal.captions import images
from yolo_data.multimodal.captions.arrow_files import Tables, check_captions
from yolo_data.multimodal.tensors import row_counts, stack_padded, tensor_from
from yolo_data.multimodal.tokenizers import load_tokenizer
from yolo_data.redaction import redacted_cause
from yolo_data.support.arguments import whole_number
from yolo_data.support.fingerprint import fingerprint_of_items
from yolo_data.support.wording import quoted

_STACKED = ("image", "tokens", "caption_valid", "num_dropped")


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
        self._max_captions = arguments.optional_limit("max_captions", max_captions)
        self._truncates = arguments.should_truncate(overflow)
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
        subject = f"The image in row {item['cur_id']} of {self._tables.name(item['arr_id'])}"
        check_captions(item.get("captions"), subject)
        try:
            pixels = images.upright_pixels(self.get_image(encoded), self.image_format)
        except Exception as error:  # Each of Pillow's formats fails in its own way.
            problem = f"{subject} cannot be decoded: {error}."
            raise DataError(problem) from redacted_cause(error)
        for key, size in (("width", pixels.shape[1]), ("height", pixels.shape[0])):
            if item.setdefault(key, size) != size:
                raise DataError(f"{subject} has the {key} {size}, and its dict says {item[key]!r}.")
        for transform in self.tfm_gens:
            pixels = transform(pixels)
        item["image"] = tensor_from(np.atleast_3d(pixels).transpose(2, 0, 1))
        item.update(self._text(item["captions"], subject))
        return item

    def _text(self, captions: Sequence[str], subject: str) -> dict[str, Any]:
        rows = self._max_captions or len(captions)
        if len(captions) > rows and not self._truncates:
            raise arguments.overflow_error(subject, len(captions), "captions", "max_captions", rows)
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
            raise arguments.overflow_error(subject, longest, unit, "max_token_num", width)
        return text

    def _tokens_past_the_limit(self, captions: Sequence[str], mask: torch.Tensor) -> list[int]:
        """A tokenizer does not say what it cut, so tokenise each full row again."""
        full = list(compress(captions, mask.bool().all(dim=1).tolist()))
        if not full:
            return []
        # A text has at most one token for each byte.
        ample_width = self.max_token_num + max(len(text.encode()) for text in full)
        lengths = self._tokenized(full, ample_width)["attention_mask"].sum(dim=1).tolist()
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
            (str(item.get("image_id")), *item.get("captions", ())) for item in self.dicts
        )

    def __getitem__(self, index: int) -> dict[str, Any]:
        return self.mapper(self.dicts[index])


def vlp_collate(
    inputs: Sequence[Mapping[str, Any]], *, batch_size: int | None = None
) -> dict[str, Any]:
    """Return `image`, `input_ids`, `attention_mask` and `caption_valid`, and the rest in `meta`.

    Captions are padded to the batch's largest count. `batch_size` appends samples of zeros, and
    adds `sample_valid`.
    """
    sample_count = arguments.padded_batch_size(inputs, batch_size)
    images = [item["image"] for item in inputs]
    shape, dtype = images[0].shape, images[0].dtype
    for number, image in enumerate(images):
        if image.shape != shape or image.dtype != dtype:
            raise DataError(
                f"Batch sample {number} (image {inputs[number].get('image_id')}) is {image.dtype} "
                f"{tuple(image.shape)}, and sample 0 is {dtype} {tuple(shape)}. "
                "Give the mapper an image_format and a resize."
            )
    batch: dict[str, Any] = {"image": stack_padded(images, (sample_count, *shape))}
    counts = np.zeros(sample_count, np.int64)
    counts[: len(inputs)] = row_counts([item["tokens"]["input_ids"] for item in inputs], "tokens")
    most = int(counts.max())
    for key in ("input_ids", "attention_mask"):
        rows = torch.cat([item["tokens"][key] for item in inputs]).numpy()
        batch[key] = torch.from_numpy(pad_rows(rows, counts, most).rows)
    valid = length_mask(counts, most)
    for number, item in enumerate(inputs):
        if "caption_valid" in item:
            valid[number, : counts[number]] = item["caption_valid"].numpy()
    batch["caption_valid"] = torch.from_numpy(valid)
    if all("num_dropped" in item for item in inputs):
        batch["num_dropped"] = stack_padded(
            [item["num_dropped"] for item in inputs], (sample_count, 2)
        )
    if batch_size is not None:
        batch["sample_valid"] = torch.arange(sample_count) < len(inputs)
    batch["meta"] = [{key: item[key] for key in item if key not in _STACKED} for item in inputs]
    return batch
