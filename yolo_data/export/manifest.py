"""Writing the `data.yaml` of a YOLO dataset, or of shards."""

from __future__ import annotations

from pathlib import Path
from typing import Any, Sequence

import yaml

from yolo_data.errors import DataError
from yolo_data.export.contents import FORMAT_VERSION, ExportedSplit
from yolo_data.index.geometry import Skeleton
from yolo_data.support import limits

_MOST_KEYPOINT_NAMES = 100_000  # Ultralytics lists them for each class. One list tells us all.


class _Dumper(yaml.SafeDumper):
    def represent_str(self, data: str) -> yaml.ScalarNode:
        """Outside double quotes, PyYAML writes some line breaks so that they come back changed."""
        style = None if data.isprintable() else '"'
        return self.represent_scalar("tag:yaml.org,2002:str", data, style)


_Dumper.add_representer(str, _Dumper.represent_str)


def write_manifest(
    splits: Sequence[ExportedSplit],
    folder: Path,
    places: dict[str, str],
    task: str,
    with_skeleton: bool,
) -> None:
    names, geometry = splits[0].index.names, splits[0].index.geometry
    manifest: dict[str, Any] = dict(places)
    if any(split.index.has_names for split in splits):
        manifest["names"] = dict(enumerate(names))
    else:
        manifest["nc"] = len(names)
    if channels := stated_channels(splits):
        manifest["channels"] = channels
    if task:
        manifest["task"] = task
    if geometry and with_skeleton:
        manifest.update(skeleton_keys(geometry.skeleton, len(names), has_pose_rows=task == "pose"))
    manifest["yolo_data_export"] = FORMAT_VERSION
    content = yaml.dump(manifest, None, _Dumper, allow_unicode=True, sort_keys=False).encode()
    if len(names) >= limits.CLASSES or len(content) > limits.MANIFEST_BYTES:
        raise DataError(
            f"The names of {len(names)} classes are more than a data.yaml may hold. Keep fewer "
            "with dataset.classes, or export to the format coco."
        )
    (folder / "data.yaml").write_bytes(content)


def skeleton_keys(skeleton: Skeleton, class_count: int, has_pose_rows: bool) -> dict[str, Any]:
    keys: dict[str, Any] = {}
    if has_pose_rows:
        keys["kpt_shape"] = [len(skeleton.names), 3]
    if skeleton.flip_idx:
        keys["flip_idx"] = list(skeleton.flip_idx)
    if skeleton.has_names:
        count = class_count if class_count * len(skeleton.names) <= _MOST_KEYPOINT_NAMES else 1
        keys["kpt_names"] = {class_id: list(skeleton.names) for class_id in range(count)}
    return keys


def stated_channels(splits: Sequence[ExportedSplit]) -> int:
    """Return the `channels` of the sources' manifests, or 0 if they state none."""
    parts = [part for split in splits for part in split.index.parts]
    origins = {part.stated_channels: part.origin for part in parts if part.stated_channels}
    if len(origins) > 1:
        stated = ", ".join(f"{count} for {origin}" for count, origin in origins.items())
        raise DataError(
            f"The manifests give different 'channels': {stated}. Export each by itself."
        )
    return next(iter(origins), 0)
