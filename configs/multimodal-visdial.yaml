# VisDial v1.0, as VD-GR trains on it. The dataset is the JSON file, and multimodal.features its LMDB.
model:
  micro_batch_size: 16
  mode: train
multimodal:
  pipeline: visdial
  token_mask_prob: 0.1
  region_mask_prob: 0.15
  max_tokens: 256
  max_regions: 37
  overflow: truncate
