# @package _global_
# Fine-tune a Hugging Face language model with LoRA on data.train=FILE. It needs the `hf` extra.
task:
  _target_: easgd.tasks.lora.LoRA

model:
  name: HuggingFaceTB/SmolLM2-360M-Instruct # on the Hub, or a folder
  rank: 8
  alpha: 16.0 # the adapter's output is scaled by alpha / rank
  dropout: 0.0
  targets: null # the names of the layers to adapt, such as [q_proj,v_proj]; if null, every linear layer but the head
  max_length: 1024 # tokens in a row; an answer that ends beyond them is not learned
  dtype: float32 # of the frozen weights; bfloat16 halves their memory

data:
  train: null # text, a table of prompts and completions, or chats; a file, a folder, a pattern or a name on the hub
  val: null # likewise, or else 5% of the training rows, up to 1,000
  test: null # likewise
  legacy_chats: false # true for a run begun by release 0.1, which read only each message's role and trimmed text
  # The rest are found from each file if null. All but the first are for tables.
  encoding: null
  prompt_column: null # a name
  completion_column: null # a name
  as_chat: null # true puts a prompt and its completion in the chat template; false joins them as they are
  text_column: null # a name, or a position from 0, to train on that column as plain text
  header: null # true or false
  separator: null # one character, or tab
  sheet: null # of a workbook

easgd:
  rule: streaming

optimizer:
  lr: 0.0005

schedule:
  name: linear
  warmup: 0.05

gradient:
  clip: fixed

train:
  epochs: 2
  batch_size: 8

eval:
  every_epochs: 0.5
  batch_size: 8

log:
  every_steps: 10
