# @package _global_
# A transformer that predicts the next token of your texts: data.train=FILE. size=12m and size=124m are larger.
defaults:
  - _self_
  - /size: 1m

task:
  _target_: easgd.tasks.gpt.NextToken

data:
  train: null # a file, a folder, or a pattern such as 'src/**/*.py'
  val: null # likewise, or else 5% from the end of the training text, up to about a million tokens
  test: null # likewise
  encoding: null # found from each file if null
  text_column: null # for tables and JSON Lines: a name, or a position from 0; found from each file if null

easgd:
  rule: delayed
  wire: int8
  tau: 8

optimizer:
  name: muon
  beta2: 0.95
  weight_decay: 0.1

schedule:
  name: linear
  warmup: 0.03

gradient:
  clip: fixed

eval:
  every_epochs: 0.5
