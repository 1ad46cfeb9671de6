"""What `run` does with detections: plots, the results file and accuracy."""

from __future__ import annotations

import argparse
from typing import Callable, Iterator, Sequence

from PIL import Image

from yolo_data.batch import Batch
from yolo_data.cli import options
from yolo_data.cli.run.batch_sources import BatchSource, SplitBatches
from yolo_data.config import Settings
from yolo_data.detect import Detections, Evaluator
from yolo_data.errors import DataError, warn
from yolo_data.graphcore.class_names import read_class_file
from yolo_data.imaging.overlays import draw_box
from yolo_data.storage.paths import StrPath
from yolo_data.support.arguments import whole_number
from yolo_data.support.imports import MissingExtraError
from yolo_data.support.wording import counted, printable


class Outputs:
    """Takes the detections of each batch, and plots, saves and scores them as the options ask."""

    def __init__(
        self,
        arguments: argparse.Namespace,
        settings: Settings,
        source: BatchSource,
        dataset_paths: Sequence[StrPath],
    ) -> None:
        self._settings, self._source, self._dataset_paths = settings, source, dataset_paths
        self._is_benchmark = arguments.benchmark
        self._plot_count = 0
        self._evaluator: Evaluator | None = None
        if settings.inference.plot_output:
            whole_number("inference.plot_step", settings.inference.plot_step, 1)
        if arguments.weights is not None or settings.inference.plot_output:
            self._names, is_reordered = _detector_names(settings, source)
        has_results = arguments.weights is not None and settings.inference.nms
        if has_results and isinstance(source, SplitBatches):
            names = self._names if is_reordered else None
            self._evaluator = Evaluator(source.data, settings, names=names)
            if arguments.results is None:
                self._results = options.default_output(settings, "detections.json", dataset_paths)
            else:
                self._results = options.chosen_file(arguments.results, dataset_paths)
            with options.writing(self._results):  # Fail now, and not after the whole split.
                self._results.open("a").close()

    def add(self, step: int, batch: Batch, detections: Detections | None) -> None:
        keys = self._settings.inference
        if detections is None:
            return
        if self._evaluator:
            self._evaluator.add(batch, detections)
        if keys.plot_output and step % keys.plot_step == 0:
            for image, picture in detection_pictures(
                batch, detections, self._source.original_image, self._names, keys.plot_threshold
            ):
                name = f"detection_{image}.png"
                self._plot = options.default_output(self._settings, name, self._dataset_paths)
                options.save_picture(picture, self._plot)
                self._plot_count += 1

    def report(self) -> dict[str, float]:
        if self._plot_count:
            print(f"Plots: {counted(self._plot_count, 'picture')} in {self._plot.parent}")
        if self._evaluator is None:
            return {}
        with options.writing(self._results):
            self._evaluator.save_results(self._results)
        print(f"Results: {self._results}")
        if not self._settings.eval.metrics:
            return {}
        try:
            print(self._evaluator.table(by_class=self._settings.eval.verbose))
            if self._is_benchmark:
                return {}
            scores = self._evaluator.coco_scores("bbox")
        except (DataError, MissingExtraError) as error:  # The results are safe, and may be scored.
            print(printable(str(error)))
            return {}
        print(f"Scores, against {printable(self._evaluator.origin)}:\n{scores.summary}")
        return {"map": scores.map, "map50": scores.map50}


def _detector_names(settings: Settings, source: BatchSource) -> tuple[Sequence[str], bool]:
    """Name the model's classes, and say whether the dataset numbers them otherwise."""
    count = settings.model.n_classes
    in_file, in_dataset = read_class_file(settings).names, source.names
    if len(in_file) != count:  # The file speaks of another model.
        in_file = ()
    if not source.has_names:
        return in_file, False
    shared = {name.casefold() for name in in_file} & {name.casefold() for name in in_dataset}
    unmoved = {a.casefold() for a, b in zip(in_file, in_dataset) if a.casefold() == b.casefold()}
    # With as many classes and none moved, names that differ are only spelt differently.
    if shared and (len(in_dataset) != count or unmoved != shared):
        print(f"The model's classes, from {settings.model.class_name_path}, are matched by name.")
        return in_file, True
    if len(in_dataset) == count:
        return in_dataset, False
    warn(
        f"The model has {counted(count, 'class')} and the dataset {len(in_dataset)}, so they are "
        "matched by number. To match by name, list the model's in model.class_name_path."
    )
    return in_file or in_dataset, False


def detection_pictures(
    batch: Batch,
    detections: Detections,
    original: Callable[[int], Image.Image | None],
    names: Sequence[str],
    threshold: float,
) -> Iterator[tuple[int, Image.Image]]:
    """Yield each image's position in the index, and its picture with the boxes over `threshold`.

    `original` gives a copy of an image to draw on, or None if it cannot be read.
    """
    rows, counts = (tensor.cpu() for tensor in detections)
    all_corners = batch.to_original(rows[..., :4])
    for sample, image in enumerate(batch.indices.tolist()):
        picture = original(image) if image >= 0 else None
        if picture is None:
            continue
        corners = all_corners[sample].tolist()
        for rank in reversed(range(counts[sample])):  # So that the best lie on top.
            score, class_id = float(rows[sample, rank, 4]), int(rows[sample, rank, 5])
            if score > threshold:
                name = names[class_id] if class_id < len(names) else class_id
                draw_box(picture, corners[rank], f"{name} {score:.2f}", class_id)
        yield image, picture
