"""The Loader: a dataset in, batches out."""

from __future__ import annotations

import operator
import warnings
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, Callable, Sequence

import numpy as np
import torch

from yolo_data.batch import Batch
from yolo_data.config import Config, config_of, loader_settings
from yolo_data.devices.choice import Fallback
from yolo_data.devices.trials import Agreement
from yolo_data.engine.assembly import Assembly
from yolo_data.engine.builder import refuse_oversized_settings
from yolo_data.engine.hook import Hook
from yolo_data.engine.identity import identity_of
from yolo_data.engine.on_demand import OnDemand
from yolo_data.engine.prefetcher import Prefetcher
from yolo_data.engine.prefetching_loader import Lookahead, PrefetchingLoader
from yolo_data.engine.problems import ProblemReporter
from yolo_data.engine.schedule import decoding_lead
from yolo_data.errors import DataError, DataWarning
from yolo_data.index import Index, summarise
from yolo_data.order.ranks import Ranks
from yolo_data.order.share import EpochShare
from yolo_data.order.state import Identity
from yolo_data.plan.settling import settled
from yolo_data.reading import Data, check_val_mode, open_for_mode
from yolo_data.support.arguments import check_function, checked_mode, whole_number
from yolo_data.support.log import inform, verbosity
from yolo_data.support.parallel import thread_count


class Loader(PrefetchingLoader):
    """Iterates over one epoch of fixed-shape batches at a time, made ahead on threads.

    Args:
        data: The path or URL of a folder, a `data.yaml`, a list of images, an annotation file or
            an archive. Or a list of these, which are mixed, or an `Index`.
        cfg: From `load_config`, or a file, a shipped recipe's name, or a dict of keys, dotted or
            nested, that change the default recipe, `training-640.yaml`.
        mode: `"train"` shuffles the split `train`. `"val"` reads `val` in order. So does
            `"test"`, which reads a dataset without splits whole, where `"val"` refuses it.
        batch_size: The samples per batch on this rank. The default is `model.micro_batch_size`.
        device: `"cpu"`, `"cuda"`, `"cuda:N"`, `"mps"`, or `"auto"` for the current CUDA device
            if there is one.
        num_workers: How many threads. The default is `system.num_workers`, capped at the
            usable cores, or at one more while images are decoded every epoch.
        seed: With the epoch, it decides every sample. Give all ranks the same one.
        rank: This process's number in a distributed job.
        world_size: The number of processes. Train mode finds both in `torch.distributed`, even
            if the group is made later, or else in the environment. Test mode divides the data only
            if you pass both.
        image_weights: For train mode, a number for each image of the index. An epoch
            keeps its length, and picks images in proportion.
        augment: Called as `augment(image, labels, rng)` on the loader's threads, for each finished
            sample. It takes and returns an (H, W, C) array, and (n, 5) rows of a class from 0 and
            cx, cy, w, h as fractions. Resuming stays exact if `rng` is all its randomness.
        transform: Takes each Batch, on the caller's thread. Its result is what is handed out.
        verbose: Log a summary of the dataset, and show progress bars while it is read.

    Raises:
        DataError: For bad input of any kind.
    """

    _NOT_COPIED = ("_stages",)

    def __init__(
        self,
        data: Data,
        cfg: Config | None = None,
        *,
        mode: str = "train",
        batch_size: int | None = None,
        device: str | torch.device = "auto",
        num_workers: int | None = None,
        seed: int = 0,
        rank: int | None = None,
        world_size: int | None = None,
        image_weights: Sequence[float] | np.ndarray | torch.Tensor | None = None,
        augment: Hook | None = None,
        transform: Callable[[Batch], Any] | None = None,
        verbose: bool = True,
    ) -> None:
        is_training = checked_mode(mode) == "train"
        ranks = Ranks.find(rank, world_size, is_training)
        super().__init__(is_training, ranks, seed, transform, device)
        if augment is not None:
            check_function("augment", augment)
        settings = loader_settings(cfg)
        if batch_size is None:
            batch_size = settings.model.micro_batch_size
        batch_size = whole_number("batch_size", batch_size, 1)
        threads = thread_count(num_workers, settings.system.num_workers)
        self._may_add_thread = num_workers is None and threads < settings.system.num_workers
        refuse_oversized_settings(settings, batch_size, self.device)

        with verbosity(verbose):
            index = open_for_mode(data, settings, is_training)
            check_val_mode(index, data, mode)
        with verbosity(verbose and ranks.rank == 0):
            settings = settled(settings, index, data, is_training, image_weights)
        self._assembly = Assembly(index, settings, is_training, threads, image_weights, augment)
        share = EpochShare(len(index), batch_size, ranks.rank, ranks.world_size)
        self._assemble(share, self.device)
        # The weights have been checked by now, and the caller may write to its array later.
        self._assembly = replace(self._assembly, image_weights=_copied(image_weights))
        if verbose and ranks.rank == 0 and not ranks.awaits_group:
            summary = summarise(index, settings.dataset.train if is_training else None)
            inform(self._stages.caches.added_to(summary))

    @property
    def index(self) -> Index:
        """The dataset that `Batch.indices` refers to, with its class `names`."""
        return self._stages.index

    @property
    def cfg(self) -> Any:
        """A frozen copy of the settings that it reads, with all that the dataset decided."""
        return config_of(self._assembly.settings)

    def sample(self, i: int) -> Batch:
        """Return the sample that image `i` of `index` leads in this epoch, as a batch of one.

        The CPU makes it on your thread, and `transform` is not applied. The position does not move.
        """
        stages, image_id = self._stages, self.index.position(operator.index(i))
        samples = stages.planner.led_by(image_id, self.epoch)
        if samples is None:
            raise DataError(f"With these weights, image {i} leads no sample in epoch {self.epoch}.")
        spec = replace(stages.builder.spec, batch_size=1)
        maker = OnDemand(stages.decoder, stages.recipe, spec, self._assembly.augment)
        delivery = maker.render(samples)
        ProblemReporter.for_decoder(stages.decoder, spec.max_bbox).report(delivery)
        return delivery.batch.to(self.device)

    def diagnostics(self) -> Diagnostics:
        """Say which decoder and renderer are in use, and how long each stage has taken so far."""
        stages = self._stages
        return Diagnostics(
            renderer=stages.builder.renderer.name,
            decoder=(stages.gpu_decoder or stages.decoder).name,
            renderer_obstacle=stages.render_fallback,
            decoder_obstacle=stages.decode_fallback,
            stage_seconds=dict(stages.clock.seconds),
            gpu_decoded_share=stages.clock.gpu_decoded_share,
            batches_ahead=decoding_lead(stages, self._threads),
            trials=stages.trials,
        )

    def _identity(self) -> Identity:
        return identity_of(self._stages)

    def _source_and_fingerprint(self) -> tuple[str, str]:
        return self.index.origin, self.index.fingerprint

    def _repr_details(self) -> str:
        spec = self._stages.builder.spec
        mode = "train" if self._is_training else "test"
        shape = "x".join(map(str, spec.images.shape[1:]))
        origin = self.index.origin
        return f": {mode} mode, {spec.task.task}, {shape} on {self.device}, from {origin}"

    def _restart(self, share: EpochShare, device: torch.device) -> None:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore", DataWarning)
            self._assemble(share, device)

    def _assemble(self, share: EpochShare, device: torch.device) -> None:
        self._stages = stages = self._assembly.stages(share, self._seed, device)
        self._threads = self._assembly.threads
        # Each decode ends with a wait for the GIL, and one more thread keeps the cores busy then.
        if self._may_add_thread and not stages.is_all_cached:
            self._threads += 1
        # Training follows a validation, and needs the GPU's memory more than the next one does.
        stop = share.steps if stages.pools_on_gpu and not self._is_training else None
        new_prefetcher = partial(Prefetcher, stages, thread_count=self._threads, stop=stop)
        problems = ProblemReporter.for_decoder(stages.decoder, stages.builder.spec.max_bbox)
        self._start(Lookahead(new_prefetcher, problems, stages.free_memory), share, device)


@dataclass(frozen=True)
class Diagnostics:
    """Which path a Loader takes, and where its threads have spent their time so far."""

    renderer: str
    decoder: str  # With a GPU decoder, the host still takes the files that it cannot.
    renderer_obstacle: Fallback | None  # Why the CPU renders for a GPU: a `reason` and a `remedy`.
    decoder_obstacle: Fallback | None  # Why the host decodes for the GPU's renderer.
    stage_seconds: dict[str, float]  # For plan, read, decode and render, summed over the threads.
    gpu_decoded_share: float
    batches_ahead: int  # The most batches whose images are decoded before they are asked for.
    trials: tuple[Agreement, ...]  # How a GPU's pixels compared with the CPU's at the start.


def _copied(image_weights: Any) -> np.ndarray | None:
    if isinstance(image_weights, torch.Tensor):
        image_weights = image_weights.detach().cpu().double().numpy()
    return None if image_weights is None else np.array(image_weights, np.float64)
