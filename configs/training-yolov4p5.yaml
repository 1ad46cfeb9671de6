# YOLOv4-P5 training at 416 px on 16 IPUs, with the values of Graphcore's example.
system:
  num_ipus: 16
model:
  activation: mish
  class_name_path: ./configs/class_name.yaml
  precision: mixed
  image_size: 416
  mode: train
  max_nlabels_p3: 1000
  max_nlabels_p4: 500
  max_nlabels_p5: 200
  pipeline_splits:
    - backbone.cspdark2.csp.res_modules.1
    - backbone.cspdark4.csp.bottleneck_conv1
    - neck.cspUp2.bneck_csp.res_modules.0.conv1
  anchors:
    p3width: [6, 13, 11, 27]
    p3height: [8, 12, 26, 19]
    p4width: [24, 54, 39, 88]
    p4height: [40, 38, 74, 73]
    p5width: [66, 123, 226, 293]
    p5height: [135, 195, 119, 258]
ipuopts:
  device_iterations: 4
  gradient_accumulation: 16
inference:
  class_conf_threshold: 0.001
  obj_threshold: 0.001
  iou_threshold: 0.6
training:
  stochastic_rounding: true
dataset:
  max_bbox_per_scale: 150
  mosaic: true
  color: true
  train:
    data_aug: true
eval:
  metrics: false
