"""Writers of tar shards and Parquet files, as other programs make them."""

import io
import json
import tarfile
from pathlib import Path

import cv2
import pytest

from tests.helpers import texture, write

JPEG = cv2.imencode(".jpg", texture(40, 20))[1].tobytes()


def row(bbox=(4, 2, 20, 10), category=0, image=JPEG):
    """Return a row of Hugging Face's Parquet, with one object."""
    objects = {"bbox": [list(bbox)], "category": [category]}
    return {"image": {"bytes": image, "path": None}, "objects": objects}


def write_tar(path, members):
    path.parent.mkdir(parents=True, exist_ok=True)
    with tarfile.open(path, "w") as tar:
        for name, content in members.items():
            content = content.encode() if isinstance(content, str) else content
            info = tarfile.TarInfo(name)
            info.size = len(content)
            tar.addfile(info, io.BytesIO(content))
    return path


def objects_of(index, i):
    """Return an image's boxes as Hugging Face keeps them."""
    rows = index.boxes(i).astype(float)
    sides = rows[:, 3:] * index.image_wh[i]
    corners = rows[:, 1:3] * index.image_wh[i] - sides / 2
    boxes = [[*corner, *side] for corner, side in zip(corners.tolist(), sides.tolist())]
    return {"bbox": boxes, "category": rows[:, 0].astype(int).tolist()}


def write_shards(index, folder, each=7, split="train", as_json=False):
    for first in range(0, len(index), each):
        members = {}
        for i in range(first, min(first + each, len(index))):
            file = Path(index.path(i))
            members[file.name] = file.read_bytes()
            if as_json:
                members[f"{file.stem}.json"] = json.dumps({"objects": objects_of(index, i)})
            else:
                rows = (" ".join(map(str, row)) + "\n" for row in index.boxes(i).tolist())
                members[f"{file.stem}.txt"] = "".join(rows)
        write_tar(folder / f"{split}-{first // each:06}.tar", members)
    write(folder / "classes.txt", "\n".join(index.names))
    return folder


def write_table(path, rows, names=None, **options):
    arrow, parquet = pytest.importorskip("pyarrow"), pytest.importorskip("pyarrow.parquet")
    label = {"feature": {"names": names, "_type": "ClassLabel"}, "_type": "List"}
    features = {"scene": {"names": ["not these"]}, "objects": {"bbox": {}, "category": label}}
    metadata = {"huggingface": json.dumps({"info": {"features": features}})} if names else None
    path.parent.mkdir(parents=True, exist_ok=True)
    parquet.write_table(arrow.Table.from_pylist(rows, metadata=metadata), path, **options)
    return path


def write_parquet(index, folder, each=7, compression="snappy"):
    """Write two files, with row groups of `each`."""
    files = [Path(path) for path in index.paths()]
    rows = [
        {"image": {"bytes": file.read_bytes(), "path": file.name}, "objects": objects_of(index, i)}
        for i, file in enumerate(files)
    ]
    for number, half in enumerate([rows[: len(rows) // 2], rows[len(rows) // 2 :]]):
        path = folder / f"data/train-0000{number}-of-00002.parquet"
        options = {"compression": compression, "use_dictionary": compression != "none"}
        write_table(path, half, list(index.names), row_group_size=each, **options)
    return folder


def records_of(index, image_of):
    objects = [objects_of(index, i) for i in range(len(index))]
    return [
        {
            "image": image_of(path),
            "boxes": [[x, y, x + w, y + h] for x, y, w, h in labels["bbox"]],
            "classes": labels["category"],
        }
        for path, labels in zip(index.paths(), objects)
    ]
