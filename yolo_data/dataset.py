"""Graphcore's map-style Dataset, on the Loader's planner and renderer."""

from __future__ import annotations

import operator
import os
import sys
import tempfile
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from typing import Any, List, Sequence, SupportsIndex, Tuple

import numpy as np
import psutil
import torch
from PIL import Image

from yolo_data.batch.spec import BatchSpec
from yolo_data.config import KEYS, Config, Settings, expanded_config, loader_settings
from yolo_data.config.loading import with_found_values
from yolo_data.config.settings import check_training_keys
from yolo_data.engine.on_demand import OnDemand, WorkerCache
from yolo_data.engine.problems import ProblemReporter
from yolo_data.errors import DataError, warn
from yolo_data.imaging.decoding import UndecodableError
from yolo_data.index import Index, summarise
from yolo_data.order.ranks import Ranks
from yolo_data.pixels.decoder import DecodedForm, HostDecoder
from yolo_data.plan import Recipe
from yolo_data.plan.lost_objects import warn_of_lost_objects
from yolo_data.plan.random_streams import RandomStreams
from yolo_data.plan.settling import settled
from yolo_data.reading import Data, check_val_mode, index_of_images, open_for_mode, open_split
from yolo_data.reading.finding import expected_label_files
from yolo_data.reading.formats.table import DEFAULT_FORMAT
from yolo_data.reading.value_range import with_value_range
from yolo_data.storage.archives.download import download
from yolo_data.storage.paths import StrPath, is_http, public_part
from yolo_data.storage.retries import Retrier
from yolo_data.support.arguments import checked_mode
from yolo_data.support.log import inform, verbosity
from yolo_data.synthetic import synthetic_jpeg

Item = Tuple[torch.Tensor, ...]
PathsSizesAndIds = Tuple[List[str], List[Any], List[Any]]  # As Graphcore's methods return them.
# These keys choose a Dataset's images, and must not apply to another list of images.
_IMAGE_CHOOSING_KEYS = (
    "dataset.train.file",
    "dataset.test.file",
    "dataset.test.annotation",
    "dataset.fraction",
    "dataset.val_fraction",
    "dataset.val_groups",
    "dataset.empty_images",
    "dataset.tile_size",
)


class Dataset(torch.utils.data.Dataset[Item]):
    """Items of image (C, H, W), labels (max_bbox, 5), original (width, height) and index.

    A `dataset.task` other than `detect` adds its field as a fifth.

    Classes start at 1 in train mode, and at 0 in the others. Every call is augmented afresh, from
    `torch.initial_seed()`, the rank and a count of calls.

    Args:
        path: A root that holds the folder `dataset.name`, or anything that Loader takes.
        cfg: As for Loader, or a node from Graphcore's app.
        mode: As for Loader, or `"test_inference"`, which ignores `path` and repeats the
            image `dataset.test.image`, or a generated one.
        verbose: As for Loader.
    """

    def __init__(self, path: Data | None, cfg: Config, mode: str, *, verbose: bool = True) -> None:
        self.mode = checked_mode(mode, "test_inference")
        self.cfg = expanded_config(cfg)
        settings, is_training = loader_settings(self.cfg), mode == "train"
        self.maximum_synthetic_data = 10_000
        self._is_lone_image = mode == "test_inference"

        with verbosity(verbose):
            if self._is_lone_image:
                lone_image = _LoneImageDecoder(settings)
                settings = lone_image.settings
                self._decoder: HostDecoder = lone_image
            else:
                index = _open_as_graphcore_does(path, settings, is_training)
                check_val_mode(index, path, mode)
                # A mosaic's partners are picked with replacement, as they are with weights.
                weights = np.ones(len(index)) if is_training else None
                settings = settled(settings, index, path or index, is_training, weights)
                self._decoder = HostDecoder.for_mode(index, settings, is_training)
                if index.tiling:
                    inform("Dataset decodes a whole image for each tile. Loader decodes it once.")
        self.cfg = with_found_values(self.cfg, settings)
        self.dataset = self.cfg.dataset.train if is_training else self.cfg.dataset.test
        recipe = Recipe.from_settings(settings, is_training)
        if not self._is_lone_image:
            warn_of_lost_objects(self._decoder.index, recipe)
        if is_training:
            _refuse_keys_that_need_epochs(settings)
            check_training_keys(settings)
        self._index, self._first_class = self._decoder.index, recipe.first_class
        spec = _item_spec(settings, is_training, getattr(self.cfg.model, "half", None), self._index)
        cache = None
        if not self._is_lone_image:
            cache = WorkerCache(settings.dataset, is_training, self._decoder)
        self._maker = OnDemand(self._decoder, recipe, spec, cache=cache)
        self._problems = ProblemReporter.for_decoder(self._decoder, recipe.max_bbox)
        # Found now, since a spawned worker is in no process group. PopTorch's ranks are MPI's.
        self._ranks = (
            Ranks.find(None, None, is_training=True).rank,
            int(os.getenv("OMPI_COMM_WORLD_RANK", 0)),
        )
        self._calls = 0
        self._first_process_id, self._first_seed = os.getpid(), torch.initial_seed()
        if verbose and cache and not any(self._ranks):
            summary = summarise(self._index, settings.dataset.train if is_training else None)
            inform(cache.caches.added_to(summary))
        self.img_data = self.get_image(0) if self._is_lone_image else None

    def __setstate__(self, state: dict[str, Any]) -> None:
        """Seed PopTorch's loading process, which inherits no seed but passes one to its workers."""
        vars(self).update(state)
        if "poptorch" in sys.modules:
            ancestors = [process.pid for process in psutil.Process().parents()]
            if self._first_process_id in ancestors:
                torch.default_generator.manual_seed(self._first_seed)

    def __len__(self) -> int:
        return self.maximum_synthetic_data if self._is_lone_image else len(self._index)

    def __getitem__(self, index: SupportsIndex) -> Item:
        position = self._position(index)
        self._calls += 1
        # Workers have copies of the count, and a `worker_init_fn` may give them all one seed.
        worker = getattr(torch.utils.data.get_worker_info(), "id", 0)
        streams = RandomStreams(torch.initial_seed(), *self._ranks, worker, position, self._calls)
        delivery = self._maker.sample(position % len(self._index), streams)
        self._problems.report(delivery)
        batch = delivery.batch._replace(indices=torch.tensor([position]))
        return tuple(tensor[0] for tensor in batch)

    def get_image(self, index: SupportsIndex) -> Image.Image:
        """Return the original, upright and in RGB."""
        image_id = self._position(index) % len(self._index)
        try:
            return Image.fromarray(self._decoder.whole_rgb(image_id))
        except UndecodableError as error:
            name = "dataset.test.image" if self._is_lone_image else self._index.path(image_id)
            raise DataError(f"{name} cannot be decoded: {error}.") from None

    # These lists are made on demand. Items never read them, so workers hold no copy of them.
    @cached_property
    def images_path(self) -> list[str] | None:
        return None if self._is_lone_image else self._index.paths()

    @cached_property
    def labels_path(self) -> list[str] | None:
        return None if self._is_lone_image else self.get_labels_names()

    @cached_property
    def images_id(self) -> list[Any]:
        return list(range(len(self))) if self._is_lone_image else _ids(self._index)

    @cached_property
    def images_shapes(self) -> Any:
        """The [width, height] of each image."""
        sizes = self._index.image_wh
        return sizes.repeat(len(self), axis=0) if self._is_lone_image else sizes.tolist()

    @cached_property
    def labels(self) -> Any:
        return self.get_labels()

    def get_labels(self) -> Any:
        """Return each image's (n, 5) float32 labels, as fractions of the original."""
        if self._is_lone_image:
            return np.ones((len(self), 1, 5))
        rows = self._index.box_rows.copy()
        rows[:, 0] += self._first_class
        return np.split(rows, self._index.box_offsets[1:-1])

    def get_labels_names(self) -> list[str]:
        """Return where each image's YOLO label file is, or would be."""
        return expected_label_files(self.images_path or [], self._index.parts[0].root)

    def get_image_names_shapes(self, path: StrPath) -> PathsSizesAndIds:
        """Return the paths, [width, height] and ids of the usable images in a list file."""
        defaults = {name: KEYS[name].default for name in _IMAGE_CHOOSING_KEYS}
        settings = loader_settings(self.cfg).changed(defaults)
        return _described(open_split(path, "train" if self.mode == "train" else "val", settings))

    def verify_images(self, images_path: Sequence[StrPath]) -> PathsSizesAndIds:
        """Return the paths, [width, height] and ids of the usable files, and warn of the others."""
        index = index_of_images([os.fspath(path) for path in images_path])
        for note in index.notes:
            warn(f"{note}.")
        return _described(index)

    def _position(self, index: SupportsIndex) -> int:
        if not -len(self) <= operator.index(index) < len(self):
            raise IndexError(f"Item {index} is outside a dataset of {len(self)}.")
        return operator.index(index) % len(self)


class _LoneImageDecoder(HostDecoder):
    """Decodes the image of `test_inference` from memory, anew for each sample."""

    def __init__(self, settings: Settings) -> None:
        source = settings.dataset.test.image
        with tempfile.TemporaryDirectory() as folder:
            file = Path(folder, "image")
            if is_http(source):
                download(source, file, Retrier(settings.dataset.storage_timeout))
            elif source:
                file = Path(source).expanduser()
            else:
                file.write_bytes(synthetic_jpeg())
            index = index_of_images([str(file)])
            if not len(index):
                reason = index.notes[0].kind.reason
                raise DataError(f"Cannot use dataset.test.image, {public_part(source)}: {reason}.")
            self._data = file.read_bytes()
            self.settings = with_value_range(settings, index, index, is_training=False)
        # Graphcore gives the image one label of ones.
        labelled = replace(index, box_rows=np.ones((1, 5), np.float32), box_offsets=np.arange(2))
        super().__init__(labelled, DecodedForm.of(self.settings, is_training=False))

    def read(self, image_id: int) -> bytes:
        return self._data


def _open_as_graphcore_does(root: Any, settings: Settings, is_training: bool) -> Index:
    """Open a split. If the list file that Graphcore's app would read exists, use that one."""
    dataset, data = settings.dataset, root
    key = "train.file" if is_training or dataset.val_fraction else "test.file"
    if isinstance(root, (str, os.PathLike)) and DEFAULT_FORMAT.satisfies(dataset.format):
        name = settings.value_of(f"dataset.{key}")
        for folder in (f"{root}{dataset.name}", f"{root}/{dataset.name}"):
            if os.path.isfile(f"{folder}/{name}"):
                # A list that was given is found from its folder, and so is the other split's.
                data = folder if dataset.given(key) else f"{folder}/{name}"
                break
    index = open_for_mode(data, settings, is_training)
    if is_training and index.shares:
        raise DataError(
            "Dataset cannot follow the weights of a mix, since its sampler chooses the images. Use "
            "Loader, or mix without weights."
        )
    if not index.has_names:  # Then the scan had no count of classes to check against.
        _check_classes(index, settings.model.n_classes)
    return index


def _check_classes(index: Index, class_count: int) -> None:
    bad_rows = np.flatnonzero(index.box_rows[:, 0] >= class_count)
    if len(bad_rows):
        row = bad_rows[0]
        image_id = int(index.images_of(row))
        raise DataError(
            f"The labels of {index.path(image_id)} have class {index.box_rows[row, 0]:.0f}, which "
            f"is outside 0..{class_count - 1}. Correct the label, or raise model.n_classes."
        )


def _refuse_keys_that_need_epochs(settings: Settings) -> None:
    train = settings.dataset.train
    if train.balance_classes:
        raise DataError(
            "Dataset cannot obey dataset.train.balance_classes, since your sampler chooses the "
            "images. Use Loader, or set the key to false."
        )
    if train.close_mosaic and train.data_aug:
        raise DataError(
            "Dataset cannot obey dataset.train.close_mosaic, since it does not know the epoch. Use "
            "Loader, or set the key to 0 to keep the strong augmentations to the end."
        )


def _item_spec(settings: Settings, is_training: bool, half: bool | None, index: Index) -> BatchSpec:
    """Return the spec of one item. Graphcore's programs add `model.half`, which is `half` here."""
    if half is not None:
        settings = settings.changed({"model.precision": "half" if half else "single"})
    return BatchSpec.from_settings(settings, is_training, 1, settings.model.ipu, index)


def _described(index: Index) -> PathsSizesAndIds:
    return index.paths(), index.image_wh.tolist(), _ids(index)


def _ids(index: Index) -> list[Any]:
    """Return COCO's image ids, or else each file's stem, as a number if it is one."""
    if ids := index.coco_ids:
        return list(ids.image_ids)
    stems = (Path(path).stem for path in index.paths())
    return [int(stem) if stem.isdecimal() else stem for stem in stems]
