"""The trainers. Each is a class of this module, so that DDP's processes can import it."""

from __future__ import annotations

from typing import Any, ClassVar

from yolo_data.errors import DataError
from yolo_data.integrations.ultralytics.arguments import (
    avoid_misleading_flips,
    refuse_unsupported,
)
from yolo_data.integrations.ultralytics.batches import TrainingBatches
from yolo_data.support.imports import import_extra
from yolo_data.support.log import inform
from yolo_data.support.wording import listed, quoted

TESTED_VERSIONS = ("8.4.190",)

_ultralytics = import_extra("ultralytics", "ultralytics")
_yolo = import_extra("ultralytics.models.yolo", "ultralytics")


class _WithOurLoader:
    TASK: ClassVar[str]
    args: Any
    data: Any

    def __init__(self, *arguments: Any, **keywords: Any) -> None:
        super().__init__(*arguments, **keywords)
        if self.args.task != self.TASK:
            raise DataError(
                f"This trainer is for {self.TASK}, and the model is for {self.args.task}. Pass "
                "trainer=trainer_for(model.task)."
            )
        given = keywords.get("overrides") or {}
        avoid_misleading_flips(self.args, given, list(map(str, self.data["names"].values())))
        if not ("cache" in given or self.args.cache or self.args.resume):
            self.args.cache = "auto"  # A Loader's default. The validator then has no cache.
        refuse_unsupported(self.args)  # Before DDP starts, which would bury the message.
        if _ultralytics.__version__ not in TESTED_VERSIONS:
            inform(
                f"This trainer was tested with Ultralytics {listed(TESTED_VERSIONS)}, and yours "
                f"is {_ultralytics.__version__}."
            )

    def get_dataloader(
        self, dataset_path: Any, batch_size: int = 16, rank: int = 0, mode: str = "train"
    ) -> Any:
        if mode == "train":
            return TrainingBatches(self, dataset_path, batch_size, is_sharded=rank != -1)
        # Ultralytics' validator keeps its loader, so that scores stay comparable.
        return super().get_dataloader(dataset_path, batch_size, rank, mode)  # type: ignore[misc]


class DetectionTrainer(_WithOurLoader, _yolo.detect.DetectionTrainer):  # type: ignore[name-defined]
    """Trains on boxes."""

    TASK = "detect"


class SegmentationTrainer(_WithOurLoader, _yolo.segment.SegmentationTrainer):  # type: ignore[name-defined]
    """Trains on masks."""

    TASK = "segment"


class PoseTrainer(_WithOurLoader, _yolo.pose.PoseTrainer):  # type: ignore[name-defined]
    """Trains on keypoints."""

    TASK = "pose"


class OBBTrainer(_WithOurLoader, _yolo.obb.OBBTrainer):  # type: ignore[name-defined]
    """Trains on oriented boxes."""

    TASK = "obb"


_TRAINERS = {
    trainer.TASK: trainer
    for trainer in (DetectionTrainer, SegmentationTrainer, PoseTrainer, OBBTrainer)
}


def trainer_for(task: str) -> type:
    """Return the class to pass as `trainer` for `"detect"`, `"segment"`, `"pose"` or `"obb"`.

    It takes Ultralytics' own arguments, and raises DataError for one that it cannot obey.
    """
    if task not in tuple(_TRAINERS):
        raise DataError(f"There are trainers for {', '.join(_TRAINERS)}, not for {quoted(task)}.")
    return _TRAINERS[task]
