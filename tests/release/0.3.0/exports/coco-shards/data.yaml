names:
  0: cat
  1: dog
yolo_data_export: 1
