"""What exists only to match Graphcore's YOLOv4 app, for `Dataset` and `yolo-data run`."""
