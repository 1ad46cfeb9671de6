# Images with captions, at X-Decoder's sizes. The dataset is an Arrow file, or a folder of them.
model:
  image_size: 224
  micro_batch_size: 32
  mode: train
multimodal:
  pipeline: captions
  max_tokens: 77
  max_captions: 5
  overflow: truncate
