# @package _global_
# Classify images: data.train=FOLDER, with a folder in it for each class. They are held in memory, up to 8 GB.
task:
  _target_: easgd.tasks.image_classification.ImageClassification

data:
  train: null # a folder, tar or zip; it may hold train/, val/ and test/, each with the classes' folders
  val: null # likewise, or else val_share of the training images
  test: null
  val_share: 0.1
  test_share: 0.1
  seed: 0 # of that split, which keeps each class's share
  balance: false # draw every class equally often

model:
  image_size: 32 # every image is scaled and cropped to this square
  channels: [32, 64, 128] # a block for each: convolution, pooling, BatchNorm
  dropout: 0.0
  shift: 2 # in training, move each image by up to this many pixels
  flip: true # and mirror half of them

easgd:
  rule: streaming
  wire: ${unless_streaming:int8} # these two are for the other rules; streaming chooses its own
  tau: ${unless_streaming:8}

optimizer:
  lr: 0.004
  weight_decay: 0.1

schedule:
  name: cosine
  warmup: 0.05

train:
  epochs: 6

eval:
  metric: accuracy
