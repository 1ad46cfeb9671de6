"""The rules and flags that exist only to match Graphcore's YOLOv4 app."""
