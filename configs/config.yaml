# Every setting of `easgd.train`. An experiment changes some of them: +experiment=lstm
defaults:
  - _self_
  - exchange: allreduce

seed: 0
backend: auto # cpu, cuda, mps, or auto for the GPU where there is one

run:
  name: "" # the experiment's name if empty
  dir: null # outputs/<name>-<hash of the settings that affect the result> if null

easgd:
  rule: elastic # the paper's; delayed; or streaming, which sets what says unless_streaming to auto
  tau: ${unless_streaming:16} # steps from one exchange to the next, or auto to follow the link
  wire: ${unless_streaming:null} # bf16, int8, int4 or int2, for fewer bytes than float32; auto when streaming
  alpha: null # how far a worker moves to the center; if null, beta / workers, 0.5 when delayed, or up to 1 when streaming
  beta: null # how far the center moves to the workers' mean; if null, alpha * workers or 0.9, or 1 under the other rules
  delay: null # steps from a snapshot to its pull; if null, tau when delayed, or on arrival when streaming
  center_momentum: ${unless_streaming:0.0,adaptive} # not for the paper's rule; adaptive when streaming
  fragments: ${unless_streaming:1} # parts of the model that are exchanged in turn, each once a period; or auto
  offload: null # on a GPU, keep the elastic state in host memory; if null, only where it is large
  island: null # ddp or fsdp2 makes each node one worker, whose ranks share its link; if null, each rank is a worker
  buffers: [] # patterns for the names of buffers that learn, such as a codebook, which then travel like weights
  outlier_ratio: 30.0 # an update this many times the weights is dropped, and its worker reset; null lets all pass

optimizer:
  name: adamw # sgd, eamsgd (the paper's momentum), adamw, or muon (with adamw for all but the hidden matrices)
  lr: 0.001 # the schedule's peak
  momentum: 0.9 # beta1 for adamw
  beta2: 0.999 # for adamw
  weight_decay: 0.0

schedule:
  name: constant # constant, linear or cosine
  warmup: 0.0 # share of the run over which the rate rises from zero
  floor: 0.0 # share of the peak rate left at the end

gradient:
  clip: none # none, fixed (to max_norm) or previous (to the last step's norm before clipping)
  max_norm: 1.0
  noise: 0.0 # standard deviation of Gaussian noise, added after clipping
  noise_decay: 0.0 # the deviation is divided by (1 + step) ** noise_decay

train:
  epochs: 10 # passes over the data by all workers together; may be a fraction
  steps: null # in place of epochs: optimizer steps by all workers together
  tokens: null # in place of epochs, for a language model: tokens that all workers together train on, such as 2.5e9
  batch_size: 64 # rows in one forward pass of one rank
  accumulate: 1 # batches in one step
  precision: fp32 # fp32, or mixed precision with bf16 or fp16

eval:
  every_epochs: 1.0
  batch_size: 256
  metric: loss # the validation figure that picks the best center
  goal: auto # min, max, or auto: min for a loss, error or perplexity
  patience: null # stop after this many evaluations without a gain

checkpoint: # whichever comes first, and also at the end and on a signal
  every_steps: 1000
  every_seconds: 300
  keep: 3

log:
  every_steps: 20
  paths_every_steps: null # copy a tiny model's weights and center this often, into paths.pt

task: {} # `_target_` names the Task class; other keys are its arguments
model: {} # the Task's `model` argument
data: {} # the Task's `data` argument
