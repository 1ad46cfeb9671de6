"""The Loader: a dataset in, batches out."""

from __future__ import annotations

import operator
import warnings
import weakref
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, Callable, Generator, Sequence

import numpy as np
import torch

from yolo_data.batch import Batch
from yolo_data.config import Config, Settings, config_of, loader_settings
from yolo_data.devices.choice import Fallback, chosen_device
from yolo_data.devices.trials import Agreement
from yolo_data.engine.assembly import assemble
from yolo_data.engine.builder import refuse_oversized_settings
from yolo_data.engine.hook import Hook
from yolo_data.engine.identity import identity_of
from yolo_data.engine.on_demand import OnDemand
from yolo_data.engine.prefetcher import Prefetcher
from yolo_data.engine.prefetching_loader import CopyableLoader, Lookahead, Unchanging
from yolo_data.engine.problems import ProblemReporter
from yolo_data.engine.schedule import decoding_lead
from yolo_data.engine.stages import Stages
from yolo_data.errors import DataError, DataWarning
from yolo_data.index import Index, summarise
from yolo_data.order.ranks import Order, Ranks
from yolo_data.order.share import EpochShare, Position
from yolo_data.plan.settling import settled
from yolo_data.reading import Data, check_val_mode, open_for_mode
from yolo_data.support.arguments import checked_mode, whole_number
from yolo_data.support.log import inform, verbosity
from yolo_data.support.parallel import thread_count
from yolo_data.support.wording import quoted


@dataclass(frozen=True, eq=False)
class _Arguments(Unchanging):
    """A loader's arguments, with nothing left to read or to look up."""

    index: Index
    settings: Settings
    is_training: bool
    share: EpochShare
    seed: int
    device: torch.device
    augment: Hook | None
    image_weights: np.ndarray | None = None  # (N,) float64


class Loader(CopyableLoader[Batch]):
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
            keeps its length, and draws images in proportion.
        augment: Called as `augment(image, labels, rng)` on the loader's threads, for each finished
            sample. It takes and returns an (H, W, C) array, and (n, 5) rows of a class from 0 and
            cx, cy, w, h as fractions. Draw from `rng` alone, and resuming stays exact.
        transform: Takes each Batch, on the caller's thread. Its result is what is handed out.
        verbose: Log a summary of the dataset, and show progress bars while it is read.

    Raises:
        DataError: For bad input of any kind.
    """

    _WORKING_PARTS = ("_stages", "_problems", "_lookahead", "_finalizer")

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
        super().__init__(is_training, transform)
        if augment is not None and not callable(augment):
            raise DataError(f"augment must be a function, not {quoted(augment)}.")
        settings = loader_settings(cfg)
        if batch_size is None:
            batch_size = settings.model.micro_batch_size
        batch_size, seed = whole_number("batch_size", batch_size, 1), whole_number("seed", seed, 0)
        self._threads = thread_count(num_workers, settings.system.num_workers)
        self._may_add_thread = num_workers is None and self._threads < settings.system.num_workers
        self._ranks = ranks = Ranks.find(rank, world_size, is_training)
        self._asked_device = device
        device = chosen_device(device)
        refuse_oversized_settings(settings, batch_size, device)

        with verbosity(verbose):
            index = open_for_mode(data, settings, is_training)
            check_val_mode(index, data, mode)
        with verbosity(verbose and ranks.rank == 0):
            settings = settled(settings, index, data, is_training, image_weights)
        share = EpochShare(len(index), batch_size, ranks.rank, ranks.world_size)
        arguments = _Arguments(index, settings, is_training, share, seed, device, augment)
        self._make_working_parts(arguments, image_weights)
        self._loader_arguments = replace(arguments, image_weights=_copied(image_weights))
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
        return config_of(self._loader_arguments.settings)

    @property
    def device(self) -> torch.device:
        """Where the batches lie."""
        return self._stages.backend.device

    @property
    def batch_size(self) -> int:
        """The samples per batch on this rank."""
        return self._stages.share.batch_size

    @property
    def boxes_cut(self) -> int:
        """How many boxes, in the batches handed out, did not fit `dataset.max_bbox_per_scale`."""
        return self._problems.boxes_cut

    def sample(self, i: int) -> Batch:
        """Return the sample that image `i` of `index` leads in this epoch, as a batch of one.

        The CPU makes it on your thread, and `transform` is not applied. The position does not move.
        """
        stages, image_id = self._stages, self.index.place(operator.index(i))
        samples = stages.planner.led_by(image_id, self.epoch)
        if samples is None:
            raise DataError(f"With these weights, image {i} leads no sample in epoch {self.epoch}.")
        spec = replace(stages.builder.spec, batch_size=1)
        maker = OnDemand(stages.decoder, stages.recipe, spec, self._loader_arguments.augment)
        delivery = maker.made(samples)
        ProblemReporter(self.index, spec.max_bbox, len(self.index.whole), stages.decoder).report(
            delivery
        )
        return delivery.batch.to(self.device)

    def diagnostics(self) -> Diagnostics:
        """Say which decoder and renderer are in use, and how long each stage has taken so far."""
        return Diagnostics.of(self._stages, self._threads)

    def close(self) -> None:
        """Stop the threads and free their memory. Batches already handed out stay valid."""
        self._finalizer()

    @property
    def _epoch_share(self) -> EpochShare:
        return self._stages.share

    def _about(self) -> str:
        spec = self._stages.builder.spec
        mode, shape = (
            "train" if spec.is_training else "test",
            "x".join(map(str, spec.images.shape[1:])),
        )
        return (
            f": {mode} mode, {spec.task.task}, {shape} on {self.device}, from {self.index.origin}"
        )

    def _batches(self, start: Position) -> Generator[Batch, None, None]:
        return self._lookahead.batches(start)

    def _epoch_order(self) -> Order:
        index, arguments = self.index, self._loader_arguments
        seed = arguments.seed if arguments.is_training else None
        return Order(index.origin, len(index), index.fingerprint, self.batch_size, seed)

    def _take_ranks(self, ranks: Ranks) -> bool:
        share = replace(self._stages.share, rank=ranks.rank, world_size=ranks.world_size)
        device = self.device
        if device.type == "cuda":  # A rank chooses its GPU as it joins the group.
            device = chosen_device(self._asked_device)
        if not self._finalizer.alive or (share, device) == (self._stages.share, self.device):
            return False
        close_old_parts = self._finalizer
        self._loader_arguments = replace(self._loader_arguments, share=share, device=device)
        self._remake_working_parts(self.boxes_cut)
        close_old_parts()  # Last, so that the new parts find the cache still in memory.
        return True

    def _run(self) -> dict[str, Any]:
        return identity_of(self._stages)

    def _make_working_parts(self, arguments: _Arguments, image_weights: Any) -> None:
        index, settings, share = arguments.index, arguments.settings, arguments.share
        is_training, seed, device = arguments.is_training, arguments.seed, arguments.device
        self._stages = assemble(
            index,
            settings,
            is_training,
            share,
            seed,
            device,
            self._threads,
            image_weights,
            arguments.augment,
        )
        self._problems = ProblemReporter(
            index, settings.dataset.max_bbox_per_scale, len(index.whole), self._stages.decoder
        )
        # Training follows a validation, and needs the GPU's memory more than the next one does.
        is_brief = not is_training and self._stages.pools_on_gpu
        stop = share.steps if is_brief else None
        # Each decode ends with a wait for the GIL, and one more thread keeps the cores busy then.
        has_extra_thread = self._may_add_thread and not self._stages.is_all_cached
        threads = self._threads + 1 if has_extra_thread else self._threads
        prefetcher_at = partial(Prefetcher, self._stages, thread_count=threads, stop=stop)
        self._lookahead = Lookahead(prefetcher_at, share.steps, self._problems)
        self._finalizer = weakref.finalize(self, _shut_down, self._lookahead, self._stages)

    def _remake_working_parts(self, boxes_cut: int) -> None:
        arguments = self._loader_arguments
        chosen_device(arguments.device)  # A pickle may be loaded on a host without that GPU.
        with warnings.catch_warnings():
            warnings.simplefilter("ignore", DataWarning)
            self._make_working_parts(arguments, arguments.image_weights)
        self._problems.boxes_cut = boxes_cut


@dataclass(frozen=True)
class Diagnostics:
    """Which path a Loader takes, and where its threads have spent their time so far."""

    renderer: str
    decoder: str  # With a GPU decoder, the host still takes the files that it cannot.
    renderer_obstacle: Fallback | None  # Why the CPU draws for a GPU, with a `reason` and `remedy`.
    decoder_obstacle: Fallback | None  # Why the host decodes for the GPU's renderer.
    stage_seconds: dict[str, float]  # For plan, read, decode and render, summed over the threads.
    gpu_decoded_share: float
    batches_ahead: int  # The most batches whose images are decoded before they are asked for.
    trials: tuple[Agreement, ...]  # How a GPU's pixels compared with the CPU's at the start.

    @classmethod
    def of(cls, stages: Stages, threads: int) -> Diagnostics:
        return cls(
            renderer=stages.builder.renderer.name,
            decoder=(stages.gpu_decoder or stages.decoder).name,
            renderer_obstacle=stages.render_fallback,
            decoder_obstacle=stages.decode_fallback,
            stage_seconds=dict(stages.clock.seconds),
            gpu_decoded_share=stages.clock.gpu_decoded_share,
            batches_ahead=decoding_lead(stages, threads),
            trials=stages.trials,
        )


def _copied(image_weights: Any) -> np.ndarray | None:
    """The caller may write to its own weights later. They have been checked by now."""
    if isinstance(image_weights, torch.Tensor):
        image_weights = image_weights.detach().cpu().double().numpy()
    return None if image_weights is None else np.array(image_weights, np.float64)


def _shut_down(lookahead: Lookahead, stages: Stages) -> None:
    lookahead.close()
    stages.free_memory()
