# @package _global_
# Predict the next character of a text file: data.train=FILE
task:
  _target_: easgd.tasks.language_model.LanguageModel

data:
  train: null
  val: null # a file, or else 5% from the end of the training one
  test: null # likewise
  encoding: null # found from the file if null

model:
  context: 64 # characters in a row of a batch
  embedding_size: 64
  hidden_size: 256
  layers: 1
  dropout: 0.0

easgd:
  rule: streaming
  wire: ${unless_streaming:int8} # these two are for the other rules; streaming chooses its own
  tau: ${unless_streaming:8}

optimizer:
  lr: 0.01
  weight_decay: 0.05

schedule:
  name: cosine
  warmup: 0.03

gradient:
  clip: fixed

train:
  epochs: 4
  batch_size: 32

eval:
  every_epochs: 0.5
  metric: perplexity
