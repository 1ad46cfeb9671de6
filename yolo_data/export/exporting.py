"""The function `export`: its checks, its images, and a folder that appears whole or not at all."""

from __future__ import annotations

import fcntl
import json
import os
import shutil
import socket
from contextlib import ExitStack, contextmanager, suppress
from functools import lru_cache
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Iterator, Mapping, Sequence

from yolo_data.errors import DataError, warn
from yolo_data.export.coco import write_coco
from yolo_data.export.contents import (
    ExportedSplit,
    keypoint_file_of,
    named_task,
    pose_split_of,
    with_all_shapes,
    without_shapes,
)
from yolo_data.export.file_names import file_names
from yolo_data.export.shards import write_shards
from yolo_data.export.yolo import write_yolo
from yolo_data.index import Index, shared_images, with_joined_classes
from yolo_data.index.image_bytes import ImageBytes
from yolo_data.index.parts import SPLITS
from yolo_data.reading import WHOLE
from yolo_data.reading.discovery.names import is_under
from yolo_data.reading.missing_shapes import refuse_missing_outlines
from yolo_data.storage.archives import unpacked_folder_around
from yolo_data.storage.cache_folder import cache_folder, user_cache_folder
from yolo_data.storage.paths import StrPath, dataset_holding, is_url, real_path
from yolo_data.support.arguments import whole_number
from yolo_data.support.atomic import PARTIAL_SUFFIX, written_atomically
from yolo_data.support.defaults import EXPORT_FORMATS
from yolo_data.support.log import inform
from yolo_data.support.parallel import map_with_progress
from yolo_data.support.wording import counted, quoted

_LEAST_SIDE = 32
_LOCK_VERSION = 1
_CONTENT = "data"
_LOCK_FILE = "yolo_data_export.lock"  # Says which export holds a lock on it, while that lasts.
_NAME_LENGTH = 40  # How much of the export's name goes into that of its partial folder.


def export(
    splits: Index | Mapping[str, Index],
    out: StrPath,
    format: str = "yolo",
    *,
    copy: bool = False,
    max_side: int | None = None,
    boxes_only: bool = False,
) -> Path:
    """Write some splits, with their cleaned labels, into the new folder `out`, and return its path.

    It writes all that the source has and the format can hold, and says what the format cannot.

    Args:
        splits: Indexes under the names `"train"`, `"val"` and `"test"`, whose classes are joined
            by name. One Index alone makes a dataset without splits. A YOLO row holds one kind of
            shape, which is that of the `dataset.task` that they were opened for, if any.
        format: `"yolo"`, `"coco"`, or `"shards"` for tar shards with an index.
        copy: Copy the images, in place of making symbolic links to them. An image that is not a
            local file, or that lies in a cache, is always copied.
        max_side: For shards, shrink any image whose longer side has more pixels than this.
        boxes_only: Leave out outlines, oriented boxes and keypoints.
    """
    indexes = _checked_splits(splits)
    if len({index.names for index in indexes.values()}) > 1:
        indexes = dict(zip(indexes, with_joined_classes(list(indexes.values()))))
    if not isinstance(format, str) or format not in EXPORT_FORMATS:
        raise DataError(f"format must be 'yolo', 'coco' or 'shards', not {quoted(format)}.")
    is_packed, max_side = format == "shards", checked_max_side(max_side, format)
    roots = [part.root for index in indexes.values() for part in index.parts]
    folder = new_folder(out, roots)
    task = "" if boxes_only else named_task(list(indexes.values()))
    if format == "yolo":
        _refuse_missing_outlines(indexes, task)
    indexes = without_shapes(indexes) if boxes_only else with_all_shapes(indexes, task)
    if any(index.shares for index in indexes.values()):
        warn("The weights of a mix are not exported. Each image is written once.")
    _warn_of_shared_images(indexes)
    exported = [
        ExportedSplit(name, index, file_names(index, is_packed, is_whole=name == WHOLE))
        for name, index in indexes.items()
    ]
    poses = [] if boxes_only else _pose_splits(exported, format, task)
    try:
        with _partial_folder_for(folder, roots) as partial:
            if is_packed:
                write_shards(exported, partial, max_side, task, boxes_only)
            elif format == "coco":
                write_coco(exported, poses, partial, boxes_only)
            else:
                write_yolo(exported, partial, task)
            if not is_packed:
                for split in exported:
                    link_or_copy_images(split, partial / "images" / split.name, copy)
    except OSError as error:
        cause = f"{error.strerror} ({error.filename})" if error.filename else error
        raise DataError(f"Cannot export to {folder}: {cause}.") from None
    return folder


def checked_max_side(max_side: int | None, format: str) -> int | None:
    if max_side is not None and format != "shards":
        raise DataError("Only the format 'shards' can shrink images to a max_side.")
    return None if max_side is None else whole_number("max_side", max_side, _LEAST_SIDE)


def new_folder(out: StrPath, roots: list[str]) -> Path:
    """Return the path `out`, unless it holds anything or lies in one of the datasets at `roots`."""
    if not isinstance(out, (str, os.PathLike)) or not os.fspath(out):
        raise DataError(f"out must be the path of a new folder, not {quoted(out)}.")
    if is_url(os.fspath(out)):
        raise DataError("out must be a local folder. Export there, and then upload that folder.")
    folder = real_path(out)
    if root := dataset_holding(folder, roots):
        raise DataError(f"{folder} is inside the dataset {root}. Name a folder outside it.")
    if os.path.exists(folder) and (not folder.is_dir() or any(folder.glob("*"))):
        raise DataError(f"{folder} already exists, and is not an empty folder. Name a new one.")
    return folder


def _checked_splits(splits: object) -> dict[str, Index]:
    indexes = {WHOLE: splits} if isinstance(splits, Index) else splits
    if not isinstance(indexes, Mapping) or not _are_named_indexes(indexes):
        raise DataError(
            "splits must be an Index, or a dict of them under 'train', 'val' and 'test', "
            f"not {quoted(splits)}."
        )
    if any(index.tiling for index in indexes.values()):
        raise DataError(
            "Tiles cannot be exported, since they are cut as they are loaded. Export the whole "
            "images, without tiles() or dataset.tile_size."
        )
    return dict(indexes)


def _are_named_indexes(splits: Mapping[object, object]) -> bool:
    if not splits or not all(isinstance(index, Index) for index in splits.values()):
        return False
    return splits.keys() == {WHOLE} or splits.keys() <= set(SPLITS)


def _refuse_missing_outlines(indexes: Mapping[str, Index], task: str) -> None:
    """Refuse objects that lack the task's outline, since YOLO's rows would not show which do."""
    for index in indexes.values():
        request = index.parts[0].request
        if request and request.dataset.task == task:
            refuse_missing_outlines(index, request.dataset)


def _warn_of_shared_images(indexes: Mapping[str, Index]) -> None:
    if "train" not in indexes:
        return
    for name in sorted(indexes.keys() - {"train"}):
        if shared := shared_images(indexes["train"], indexes[name]):
            warn(f"Train and {name} share {counted(len(shared), 'image')}, such as {shared[0][1]}.")


def _pose_splits(splits: Sequence[ExportedSplit], format: str, task: str) -> list[ExportedSplit]:
    """Read the source's separate files of keypoints. Only a COCO export has such a file too."""
    poses = []
    for split in splits:
        files = list(filter(None, map(keypoint_file_of, split.index.parts)))
        if files and format == "coco" and len(split.index.parts) == 1:
            poses.append(pose_split_of(split))
        elif files and not task:
            warn(
                f"This export cannot hold the keypoints of {files[0]}, which has objects of its "
                "own. To export those, set dataset.task to pose."
            )
    return list(filter(None, poses))


def link_or_copy_images(split: ExportedSplit, folder: Path, copy: bool) -> None:
    """Put a split's images into `folder`. A file in a cache is copied, since it may be removed."""
    images, caches = ImageBytes(split.index), _cache_folders(split.index)
    real_folder = lru_cache(maxsize=None)(os.path.realpath)

    def is_in_a_cache(path: str) -> bool:
        parent = os.path.dirname(path)
        parents = [real_folder(parent)]
        if os.path.islink(path):  # The source may itself be an export that links into a cache.
            parents.append(os.path.dirname(os.path.realpath(path)))
        return any(
            unpacked_folder_around(parent) or any(is_under(parent, cache) for cache in caches)
            for parent in parents
        )

    def link_or_copy(image_id: int) -> None:
        source, target = split.index.path(image_id), folder / split.file_names[image_id]
        if copy or is_url(source) or images.container_of(image_id) or is_in_a_cache(source):
            try:
                content = images.read(image_id)
            except OSError as error:
                raise OSError(error.errno, error.strerror, source) from None
            target.write_bytes(content)
        else:
            os.stat(source)  # A link to a file that is gone would be made without complaint.
            os.symlink(source, target)

    split.make_folders(folder)
    for _ in map_with_progress(link_or_copy, range(len(split.index)), "Exporting"):
        pass


def _cache_folders(index: Index) -> set[str]:
    """Return our cache folders, and the user's, where other programs keep their downloads."""
    folders = {cache_folder(), user_cache_folder()}
    for part in index.parts:
        if part.request:
            dataset = part.request.dataset
            folders.update(cache_folder(keys.cache_path) for keys in (dataset.train, dataset.test))
    return set(map(os.path.realpath, folders))


@contextmanager
def _partial_folder_for(folder: Path, sources: Sequence[str]) -> Iterator[Path]:
    """Give an empty folder, which is renamed to `folder` if the block ends without an error.

    The renaming fails if another program has filled `folder` meanwhile. `sources` are the folders
    that the export reads, which are never removed.
    """
    folder.parent.mkdir(parents=True, exist_ok=True)
    _remove_abandoned(folder, [real_path(path) for path in sources if path and not is_url(path)])
    with ExitStack() as stack:
        prefix = f".{folder.name[:_NAME_LENGTH]}."
        partial = stack.enter_context(TemporaryDirectory(PARTIAL_SUFFIX, prefix, folder.parent))
        lock_path = Path(partial, _LOCK_FILE)
        lock_file = stack.enter_context(open(lock_path, "w"))
        with suppress(OSError):  # Without a lock the file stays blank, so no export removes it.
            fcntl.flock(lock_file, fcntl.LOCK_EX)
            owner = {"version": _LOCK_VERSION, "host": socket.gethostname(), "out": folder.name}
            json.dump(owner, lock_file)
            lock_file.flush()
        content = stack.enter_context(written_atomically(folder, draft=Path(partial, _CONTENT)))
        content.mkdir()
        yield content
        if not lock_path.exists():
            raise DataError(f"{partial} was removed while the export was written. Export again.")


def _remove_abandoned(folder: Path, sources: Sequence[Path]) -> None:
    for partial in sorted(folder.parent.glob(f".*{PARTIAL_SUFFIX}")):
        is_read = any(partial in (source, *source.parents) for source in sources)
        with suppress(OSError, ValueError, LookupError, TypeError):  # Not ours, or still locked.
            if not is_read and not partial.is_symlink():
                _remove_if_abandoned(partial, folder)


def _remove_if_abandoned(partial: Path, folder: Path) -> None:
    names = set(os.listdir(partial))

    if _LOCK_FILE not in names or not names <= {_LOCK_FILE, _CONTENT}:
        return
    with open(partial / _LOCK_FILE, "r+") as lock_file:
        owner = json.load(lock_file)
        # Some network drives do not show one host's locks to another.
        is_known = owner["host"] == socket.gethostname() or owner["out"] == folder.name
        if owner["version"] != _LOCK_VERSION or not is_known:
            return
        fcntl.flock(lock_file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        if _CONTENT in names:
            shutil.rmtree(partial / _CONTENT)  # The lock file goes last, in case of another kill.
    shutil.rmtree(partial)
    inform(f"Removed {partial}, which a killed export had left.")
