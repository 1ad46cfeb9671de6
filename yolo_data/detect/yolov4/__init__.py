"""The model YOLOv4-P5: its layers, its checkpoints, and running it."""
