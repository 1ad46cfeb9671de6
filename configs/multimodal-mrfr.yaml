# Masked region feature regression, with UNITER's settings.
# The dataset is the text database, and multimodal.features the folder of region features.
model:
  micro_batch_size: 32
  mode: train
multimodal:
  pipeline: mrfr
  region_mask_prob: 0.15
  max_tokens: 62
  max_regions: 100
  max_masked: 40
  overflow: truncate
