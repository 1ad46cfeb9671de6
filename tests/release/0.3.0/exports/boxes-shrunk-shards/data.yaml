names:
  0: cat
  1: dog
  2: bird
yolo_data_export: 1
