names:
  0: cat
  1: dog
  2: bird
task: obb
yolo_data_export: 1
