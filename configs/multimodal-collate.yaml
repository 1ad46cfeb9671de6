# Every array of a folder of region features, padded by MetaCollate and VarLengthCollate.
model:
  micro_batch_size: 32
  mode: train
multimodal:
  pipeline: collate
  max_regions: 100
  overflow: truncate
