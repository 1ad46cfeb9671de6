# The recipe of RT-DETR and D-FINE. In test mode it gives plain stretched images.
model:
  image_size: 640
  micro_batch_size: 16
  mode: train
  uint_io: false
  precision: single
training:
  epochs: 80
dataset:
  max_bbox_per_scale: auto  # 300, or as many as the dataset needs.
  fit: stretch
  fill: 0
  train:
    data_aug: true
    photometric: 0.5
    zoom_out: 0.5
    iou_crop: 0.8
    close_mosaic: 8  # The last epochs go without the three steps above.
    fliplr: auto  # 0.5, unless classes are named left and right.
    scale: 0.0
    translate: 0.0
    min_box_side: 1.0
    max_box_aspect: 1000.0
    min_box_visible: 0.1  # A crop always leaves more. It is for the edges of tiles.
