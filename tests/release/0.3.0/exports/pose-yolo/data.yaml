train: images/train
val: images/val
names:
  0: cat
  1: dog
  2: bird
task: pose
kpt_shape:
- 2
- 3
flip_idx:
- 1
- 0
yolo_data_export: 1
