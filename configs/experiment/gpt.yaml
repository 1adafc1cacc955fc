# @package _global_
# A transformer that predicts the next token of your texts: data.train=FILE. size=12m and size=124m are larger.
defaults:
  - _self_
  - /size: 1m

task:
  _target_: easgd.tasks.gpt.NextToken

data:
  train: null # a file, a folder, a pattern such as 'src/**/*.py', or a data set's name on the hub
  val: null # likewise, or else 5% from the end of the training text, up to about a million tokens
  test: null # likewise
  # The rest are found from each file if null. All but the first are for tables.
  encoding: null
  text_column: null # a name, or a position from 0
  header: null # true or false
  separator: null # one character, or tab
  sheet: null # of a workbook

easgd:
  rule: streaming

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
