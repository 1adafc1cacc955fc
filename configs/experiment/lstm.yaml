# @package _global_
# Classify texts: those in data.train=FILE, or else diagnosis descriptions into their ICD-10-CM chapters.
defaults:
  - /data: text

task:
  _target_: easgd.tasks.text_classification.TextClassification

data:
  vectors: null # a GloVe or word2vec text file; tokens are then whole words, and embedding_size is the file's

model:
  vocab_size: 2000 # byte-pair tokens learnt from the training split; more if it has more characters
  max_length: 128 # tokens; longer texts are cut
  embedding_size: 128
  sparse: false # sparse gradients for the embedding
  freeze_embedding: false # keep data.vectors as they are; they then never travel
  hidden_size: 128 # of each direction
  layers: 1
  bidirectional: true
  forget_bias: 1.0
  linear_sizes: [] # hidden linear layers before the output one
  dropout: 0.5
  token_dropout: 0.15 # share of tokens replaced by the unknown one in training

easgd:
  rule: delayed
  wire: ${unless_streaming:int8}
  tau: ${unless_streaming:8}

optimizer:
  lr: 0.01
  weight_decay: 0.2

schedule:
  name: cosine
  warmup: 0.03

gradient:
  clip: fixed

train:
  epochs: 20

eval:
  metric: accuracy
