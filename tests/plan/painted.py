"""Datasets whose objects are painted in colours of their own, so that pixels tell their labels."""

import json

import numpy as np

from tests.helpers import config, texture, write

SIDE = 256
FLIP_IDX = [1, 0, 2]
JOINTS = ["left_hand", "right_hand", "head"]
# Red marks any object. Green and blue tell which.
COLOURS = np.array([(255, g, b) for g in range(15, 256, 40) for b in range(15, 256, 40)])
JOINT_COLOURS = np.array([(0, 255, 0), (0, 0, 255), (0, 255, 255)])
PAINTS = np.array([[255, 0, 0], [0, 255, 0], [0, 0, 255]], np.uint8)  # For `write_painted`.
# No filter, so that all paint has a label.
KEEP_ALL = {"min_box_side": 0, "min_box_visible": 0, "max_box_aspect": 1e9}
WARPS = {"degrees": 180, "shear": 5, "perspective": 0.0004, "flipud": 0.5, "translate": 0.25}


def task_config(task, size=SIDE, keys=None, **train):
    keys = {"dataset.task": task, "dataset.color": False, "dataset.mask_ratio": 1, **(keys or {})}
    return config(size, {"dataset.max_bbox_per_scale": 24, **keys}, **train)


def inside(polygons, x, y):
    """Tell whether points lie in any polygon, by counting the edges to their right."""
    result = np.zeros(np.shape(x), bool)
    for polygon in polygons:
        is_odd = np.zeros_like(result)
        for (x0, y0), (x1, y1) in zip(polygon, np.roll(polygon, -1, axis=0)):
            if y0 != y1:
                is_odd ^= ((y0 <= y) != (y1 <= y)) & (x < x0 + (y - y0) * (x1 - x0) / (y1 - y0))
        result |= is_odd
    return result


def centres(width, height):
    return np.meshgrid(np.arange(width) + 0.5, np.arange(height) + 0.5)


def blob(rng, radius, count=14, dent=0.65):
    angles = np.linspace(0, 2 * np.pi, count, endpoint=False) + rng.uniform(0, 1)
    radii = radius * rng.uniform(dent, 1, (count, 1))
    return np.column_stack([np.cos(angles), np.sin(angles)]) * radii


def outline(rng, kind, radius):
    """Return polygons round the origin: a blob, a ring, two parts, or a turned rectangle."""
    if kind == "ring":
        outer, hole = blob(rng, radius, dent=0.9), blob(rng, 0.4 * radius, 8)
        return [np.vstack([outer, outer[:1], hole, hole[:1]])]
    if kind == "parts":
        return [
            blob(rng, 0.48 * radius, dent=0.9) + np.array([side * radius / 2, 0])
            for side in (-1, 1)
        ]
    if kind == "rectangle":
        corners = np.array([-1 - 0.5j, 1 - 0.5j, 1 + 0.5j, -1 + 0.5j]) * 0.85 * radius
        return [(corners * np.exp(1j * rng.uniform(0, np.pi))).view(float).reshape(-1, 2)]
    return [blob(rng, radius)]


def painted_records(count=10, kinds=("blob", "ring", "parts"), with_joints=False):
    """Each image has two objects. An object's class is its number among all."""
    rng, records = np.random.default_rng(0), []
    for number in range(count):
        width, height = SIDE, int(rng.integers(150, 200))
        image, objects = texture(width, height, number) // 32, []
        for column, class_id in enumerate((2 * number, 2 * number + 1)):
            centre = np.array([64 + 128 * column, height / 2]) + rng.uniform(-1, 1, 2) * (2, 12)
            polygons = [p + centre for p in outline(rng, kinds[class_id % len(kinds)], 60)]
            image[inside(polygons, *centres(width, height))] = COLOURS[class_id]
            joints = centre + np.array([(-18, 6), (18, 6), (0, -16)]) + rng.uniform(-3, 3, (3, 2))
            for joint, colour in zip(joints, JOINT_COLOURS) if with_joints else ():
                x, y = centres(width, height)
                image[np.hypot(x - joint[0], y - joint[1]) < 5] = colour
            points = np.vstack(polygons)
            box = [*points.min(axis=0), *points.max(axis=0)]
            objects.append((class_id, box, polygons, np.column_stack([joints, [2, 1, 2]])))
        keys = ("classes", "boxes", "polygons", "keypoints")
        records.append({"image": image, **dict(zip(keys, map(list, zip(*objects))))})
    return records


def names_of(records):
    return [f"object {number}" for number in range(2 * len(records))]


def write_coco(folder, records, splits=("train", "val")):
    objects = [
        (number, *fields)
        for number, record in enumerate(records)
        for fields in zip(*(record[key] for key in ("classes", "boxes", "polygons", "keypoints")))
    ]
    content = {
        "images": [{"id": n, "file_name": f"{n:02}.png"} for n in range(len(records))],
        "categories": [
            {"id": number, "name": name, "keypoints": JOINTS}
            for number, name in enumerate(names_of(records))
        ],
        "annotations": [
            {
                "id": class_id,
                "image_id": image,
                "category_id": class_id,
                "bbox": [x0, y0, x1 - x0, y1 - y0],
                "segmentation": [polygon.ravel().tolist() for polygon in polygons],
                "keypoints": keypoints.ravel().tolist(),
            }
            for image, class_id, (x0, y0, x1, y1), polygons, keypoints in objects
        ],
    }
    for split in splits:
        write(folder / "annotations" / f"instances_{split}.json", json.dumps(content))
        for number, record in enumerate(records):
            image = record["image"].copy()
            image[0, 0] = len(split)  # The splits may share no file.
            write(folder / split / f"{number:02}.png", image)
    return folder


def paint_of(image):
    """Return the class of the object that each pixel of a (3, H, W) tensor shows, or -1."""
    pixels = image.permute(1, 2, 0).numpy().astype(float)
    unblended = pixels * 255 / pixels[..., :1].clip(min=1)
    steps = np.round((unblended[..., 1:] - 15) / 40).clip(0, 6).astype(int)
    return np.where(pixels[..., 0] > 130, 7 * steps[..., 0] + steps[..., 1], -1)


def iou(mask, other):
    return (mask & other).sum() / max((mask | other).sum(), 1)


def write_painted(folder, count, sides):
    """Paint a rectangle on each black image. Only three are painted, so none has a twin."""
    rng = np.random.default_rng(sides)
    for number in range(count):
        size = rng.integers(*sides, 2) | 1
        near = (size * rng.uniform(0, 0.4, 2)).astype(int) * (rng.random(2) < 0.7)
        far = np.where(rng.random(2) < 0.7, (size * rng.uniform(0.6, 1, 2)).astype(int), size)
        image = np.zeros((size[1], size[0], 3), np.uint8)
        if number < len(PAINTS):
            image[near[1] : far[1], near[0] : far[0]] = PAINTS[number]
            box = np.hstack([(near + far) / 2 / size, (far - near) / size])
            write(folder / "labels" / f"{number}.txt", f"{number} {' '.join(map(str, box))}")
        write(folder / "images" / f"{number}.png", image)
    return folder


def paint_and_boxes(batch):
    """Yield the hull of each paint's pixels and its box, either of which may be None."""
    batch = batch.to("cpu")
    for image, classes, corners in zip(batch.images, batch.classes(), batch.corners()):
        for class_id in range(len(PAINTS)):
            ys, xs = np.nonzero(image[class_id].numpy() > 127)
            hull = np.array([xs.min(), ys.min(), xs.max() + 1, ys.max() + 1]) if len(xs) else None
            boxes = corners[classes == class_id].numpy()
            assert len(boxes) <= 1
            yield hull, boxes[0] if len(boxes) else None
