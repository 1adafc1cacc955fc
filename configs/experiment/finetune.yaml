# @package _global_
# Fine-tune a Hugging Face text classifier on data.train=FILE. It needs the `hf` extra.
defaults:
  - /data: text

task:
  _target_: easgd.tasks.pretrained.FineTuning

model:
  name: distilbert/distilbert-base-uncased # on the Hub, or a folder
  trainable_layers: 1 # the last ones, with the head; null trains every weight. Only what trains travels.
  max_length: 128 # tokens; longer texts are cut

easgd:
  rule: delayed
  wire: ${unless_streaming:int8}
  tau: ${unless_streaming:8}

optimizer:
  lr: 0.001 # for few trainable layers; with all, try 0.00005
  weight_decay: 0.01

schedule:
  name: linear
  warmup: 0.1

gradient:
  clip: fixed

train:
  epochs: 2
  batch_size: 32

eval:
  batch_size: 64
  metric: accuracy
