# @package _global_
backend: cpu
task:
  _target_: benchmarks.faults.padded.Padded
  rows: 100000
  log: ???
  width: 256
easgd: # as the experiments ship it
  rule: delayed
  wire: int8
schedule:
  name: cosine
  warmup: 0.03
train:
  epochs: 1
  batch_size: 8
eval:
  every_epochs: 0.1
  metric: loss
