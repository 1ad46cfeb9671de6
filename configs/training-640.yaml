# The common 640 px mosaic recipe. In test mode it gives plain letterboxed images.
model:
  image_size: 640
  micro_batch_size: 16
  mode: train
  uint_io: true
dataset:
  max_bbox_per_scale: auto  # 300, or as many as the dataset needs.
  mosaic: true
  color: true
  train:
    data_aug: true
    mosaic_jitter: 0.5
    translate: 0.1
    scale: 0.5
    hsv_h_gain: 0.015
    hsv_s_gain: 0.7
    hsv_v_gain: 0.4
    fliplr: auto  # 0.5, unless classes are named left and right.
    min_box_side: 2.0
    max_box_aspect: 100.0
    min_box_visible: 0.1
