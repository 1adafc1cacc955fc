# @package _global_
# For some hundred megabytes of text, on GPUs.
# These settings are customary, and have not been tuned. On a CPU, add train.precision=fp32.
model:
  vocab_size: 4096
  context: 256
  width: 384
  layers: 6
  heads: 6
  dropout: 0.0

easgd:
  fragments: auto

optimizer:
  lr: 0.003

train:
  epochs: 1
  batch_size: 32
  precision: bf16

eval:
  every_epochs: 0.1
  batch_size: 32
