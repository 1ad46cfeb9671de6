"""Draw the pictures in `images/` from synthetic data: python docs/pictures.py"""

from pathlib import Path

from PIL import Image

from yolo_data import Loader
from yolo_data.synthetic import synthetic_dataset

FOLDER = Path(__file__).with_name("images")
SIDE, GAP = 400, 8


def samples(task, images, keys=None):
    cfg = {"model.image_size": SIDE, "dataset.task": task, "dataset.mask_ratio": 1, **(keys or {})}
    data = synthetic_dataset(32, "" if task == "detect" else task)
    with Loader(data, cfg, device="cpu", verbose=False) as loader:
        return [loader.sample(i).draw(loader.index.names) for i in images]


def save(name, pictures):
    sheet = Image.new("RGB", (len(pictures) * (SIDE + GAP) - GAP, SIDE), "white")
    for place, picture in enumerate(pictures):
        sheet.paste(picture, (place * (SIDE + GAP), 0))
    sheet.save(FOLDER / name, quality=85, subsampling=0)


def main():
    save("batch.jpg", samples("detect", [1, 2, 5, 6]))
    turned = {"dataset.train.degrees": 30}
    pasted = {"dataset.train.copy_paste": 1.0}
    masks = samples("segment", [1, 5], pasted)
    tasks = masks + samples("pose", [7], turned) + samples("obb", [5], turned)
    save("tasks.jpg", tasks)


if __name__ == "__main__":
    main()
