# @package _global_
# For a megabyte or so of text, on a CPU.
model:
  vocab_size: 1024 # byte-pair tokens learnt from the training files; fewer if they are very short
  context: 128 # tokens in a row of a batch
  width: 128
  layers: 4
  heads: 4
  dropout: 0.0

optimizer:
  lr: 0.01

train:
  epochs: 3
  batch_size: 16

eval:
  batch_size: 32
