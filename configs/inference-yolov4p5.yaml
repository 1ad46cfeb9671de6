# YOLOv4-P5 inference at 896 px, with the values of Graphcore's example.
model:
  activation: mish
  normalization: batch
  class_name_path: ./configs/class_name.yaml
  image_size: 896
  micro_batch_size: 1
  mode: test
inference:
  class_conf_threshold: 0.4
dataset:
  name: coco
  max_bbox_per_scale: 90
