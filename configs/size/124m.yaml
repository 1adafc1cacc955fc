# @package _global_
# The size of GPT-2 small, for some gigabytes of text, on GPUs.
# These settings are customary, and have not been tuned. On a CPU, add train.precision=fp32.
model:
  vocab_size: 50304
  context: 1024
  width: 768
  layers: 12
  heads: 12
  dropout: 0.0

easgd:
  fragments: auto

optimizer:
  lr: 0.001

train:
  epochs: 1
  batch_size: 4
  accumulate: 8
  precision: bf16

eval:
  every_epochs: 0.1
  batch_size: 4
