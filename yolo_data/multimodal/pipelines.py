"""A dataset and its fixed-shape collate, from a config."""

from __future__ import annotations

import sys
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any, Callable, Tuple

import numpy as np
from torch.utils.data import Dataset

from yolo_data.config import Config, ModelSettings, settings_of
from yolo_data.config.dataset_keys import MultimodalSettings
from yolo_data.errors import DataError
from yolo_data.multimodal import regions, synthetic
from yolo_data.multimodal.captions.arrow_files import read_caption_dicts
from yolo_data.multimodal.captions.dataset import CaptionDataset, VLPreDatasetMapper, vlp_collate
from yolo_data.multimodal.captions.images import build_transform_gen
from yolo_data.multimodal.collate import MetaCollate, VarLengthCollate
from yolo_data.multimodal.dialog.dataset import VisDialDataset, visdial_collate
from yolo_data.multimodal.stores.uniter import DetectFeatLmdb, DetectFeatNpz, TxtTokLmdb
from yolo_data.multimodal.stores.visdial import VisDialFeatures
from yolo_data.multimodal.tokenizers import load_tokenizer
from yolo_data.storage.paths import StrPath
from yolo_data.support.arguments import checked_mode, whole_number
from yolo_data.support.fingerprint import fingerprint_of_items
from yolo_data.support.wording import quoted

Pipeline = Tuple[Any, Callable[..., Any]]
_UNITERS_COUNTS = "nbb_th0.2_max100_min10.json"  # The file that DetectFeatLmdb's defaults name.


def open_pipeline(cfg: Config, data: StrPath | None = None, *, seed: int = 0) -> Pipeline:
    """Return the dataset and the collate that `multimodal.pipeline` names, for a `BatchLoader`.

    Without `data`, it generates synthetic data in the cache folder. `seed` decides the masks.
    """
    settings = settings_of(cfg)
    name = settings.multimodal.pipeline
    if name not in PIPELINES:
        raise DataError(
            f"multimodal.pipeline must be one of {', '.join(PIPELINES)}, not {quoted(name)}."
        )
    path = None if data is None else Path(data).expanduser()
    if path is not None and not path.exists():
        raise DataError(f"{path} does not exist.")
    rng = np.random.default_rng(whole_number("seed", seed, 0))
    return PIPELINES[name](_Request(settings.model, settings.multimodal, path, rng))


@dataclass(frozen=True)
class _Request:
    model: ModelSettings
    keys: MultimodalSettings
    data: Path | None
    rng: np.random.Generator

    @property
    def trains(self) -> bool:
        return checked_mode(self.model.mode, "test_inference") == "train"

    def path(self, write: Callable[..., None], synthetic_name: str) -> Path:
        return self.data or synthetic.generated(write) / synthetic_name

    def features(self, write: Callable[..., None]) -> Path:
        if bool(self.data) != bool(self.keys.features):
            raise DataError(
                f"The pipeline {self.keys.pipeline} needs both a dataset and its region features "
                "in multimodal.features, or neither, for synthetic data."
            )
        return Path(self.keys.features).expanduser() if self.data else self.path(write, "features")

    def tokenizer(self) -> Any:
        return load_tokenizer(self.keys.tokenizer) if self.data else synthetic.WordTokenizer()


def _visdial(request: _Request) -> Pipeline:
    keys, features = request.keys, VisDialFeatures(request.features(synthetic.write_dialogs))
    tokenizer = request.tokenizer()
    special_ids = tokenizer.cls_token_id, tokenizer.sep_token_id, tokenizer.mask_token_id
    if None in special_ids:
        raise DataError(f"The tokenizer {keys.tokenizer} lacks CLS, SEP or MASK. Use BERT's.")
    dataset = VisDialDataset(
        request.path(synthetic.write_dialogs, "dialogs.json"),
        partial(tokenizer.encode, add_special_tokens=False),
        features,
        mode="train" if request.trains else "test",
        special_ids=special_ids,
        max_seq_len=keys.max_tokens,
        max_regions=keys.max_regions,
        mask_prob=keys.token_mask_prob,
        region_mask_prob=keys.region_mask_prob,
        rng=request.rng,
        overflow=keys.overflow,
    )
    return dataset, visdial_collate


def _with_text(kind: Any, collate: Callable[..., Any], request: _Request) -> Pipeline:
    keys, store = request.keys, _open_features(request.features(synthetic.write_regions))
    texts = TxtTokLmdb(request.path(synthetic.write_regions, "texts"), max_txt_len=-1)
    dataset = kind(keys.region_mask_prob, texts, store, rng=request.rng)
    return dataset, partial(collate, max_txt_len=keys.max_tokens, **_region_limits(keys))


def _image_only(kind: Any, collate: Callable[..., Any], request: _Request) -> Pipeline:
    store = _open_features(request.path(synthetic.write_regions, "features"))
    dataset = kind(request.keys.region_mask_prob, store, rng=request.rng)
    return dataset, partial(collate, **_region_limits(request.keys))


def _captions(request: _Request) -> Pipeline:
    keys, path = request.keys, request.path(synthetic.write_captions, "captions.arrow")
    arrows = sorted(path.glob("[!.]*.arrow")) if path.is_dir() else [path]
    if not arrows:
        raise DataError(f"There are no .arrow files in {path}. write_caption_arrow makes one.")
    dicts = read_caption_dicts(arrows, per_caption=request.trains)
    size = {"INPUT": {"IMAGE_SIZE": request.model.image_size}}
    mapper = VLPreDatasetMapper(
        request.trains,
        tfm_gens=build_transform_gen(size, request.trains),
        image_format="L" if request.model.input_channels == 1 else "RGB",
        tokenizer=request.tokenizer(),
        max_token_num=keys.max_tokens,
        arrows=arrows,
        max_captions=1 if request.trains else keys.max_captions,
        overflow=keys.overflow,
    )
    return CaptionDataset(dicts, mapper), vlp_collate


def _ragged(request: _Request) -> Pipeline:
    store = _open_features(request.path(synthetic.write_regions, "features"))
    padding = VarLengthCollate(
        max_shape=(request.keys.max_regions,), overflow=request.keys.overflow
    )
    return _StoredArrays(store), MetaCollate(collate=padding)


class _StoredArrays(Dataset[Any]):
    def __init__(self, store: Any) -> None:
        self._store, self._names = store, list(store.name2nbb)

    def __len__(self) -> int:
        return len(self._names)

    @property
    def fingerprint(self) -> str:
        return fingerprint_of_items(self._names)

    def __getitem__(self, index: int) -> dict[str, Any]:
        return {**self._store.get_dump(self._names[index]), "meta": self._names[index]}


def _open_features(folder: Path) -> Any:
    """Open region features whole, so that the collate applies `max_regions` and counts the cut."""
    if (folder / "data.mdb").is_file():
        raise DataError(f"{folder} is one database. Name the folder of features that holds it.")
    if not any(folder.glob("*/data.mdb")):
        return DetectFeatNpz(folder, max_bb=sys.maxsize)
    is_compressed = any(folder.glob("*_compressed"))
    if (folder / _UNITERS_COUNTS).is_file():
        return DetectFeatLmdb(folder, compress=is_compressed)
    return DetectFeatLmdb(folder, max_bb=sys.maxsize, compress=is_compressed)


def _region_limits(keys: MultimodalSettings) -> dict[str, Any]:
    return {name: getattr(keys, name) for name in ("max_regions", "max_masked", "overflow")}


PIPELINES: dict[str, Callable[[_Request], Pipeline]] = {
    "collate": _ragged,
    "visdial": _visdial,
    "mrfr": partial(_with_text, regions.MrfrDataset, regions.mrfr_collate),
    "mrc": partial(_with_text, regions.MrcDataset, regions.mrc_collate),
    "mrfr-image": partial(_image_only, regions.OnlyImgMrfrDataset, regions.mrfr_only_img_collate),
    "mrc-image": partial(_image_only, regions.OnlyImgMrcDataset, regions.mrc_only_img_collate),
    "captions": _captions,
}
