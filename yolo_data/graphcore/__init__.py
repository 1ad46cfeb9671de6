"""The flags and the class file of Graphcore's YOLOv4 app."""
