# Masked region feature regression, without text. The dataset is the folder of region features.
model:
  micro_batch_size: 32
  mode: train
multimodal:
  pipeline: mrfr-image
  region_mask_prob: 0.15
  max_regions: 100
  max_masked: 40
  overflow: truncate
