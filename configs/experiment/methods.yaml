# @package _global_
# For specdec compare: the four methods at equal time, and n-gram lookup, on three public sets.
out: runs/methods

target:
  path: HuggingFaceTB/SmolLM2-360M-Instruct

data:
  held_out: 128
  self_prompts: 30000
  mix:
    self: {}
    gsm8k: {split: train}

sampling:
  max_tokens: 512

regenerate:
  max_batch: 1024

engine:
  max_batch: 128
  prefill_tokens: 32768

drafter:
  target_layer_ids: [1, 11, 20, 29]  # the same for all, so that they share their features

train:
  seconds: 110
  fp8_features: true

evaluate:
  timed_prompts: 8

compare:
  temperatures: [0, 1]
  drafters:
    - dflash2 label=DFlash2
    - dspark label=DSpark
    - dflash label=DFlash
    - eagle3 label=EAGLE-3 drafter.block_size=8 train.anchors=1024  # as many slots a step as the others
    - ngram label=N-gram
  data:
    - gsm8k label=GSM8K data.split=test[:256]
    - humaneval label=HumanEval
    - mt-bench label=MT-Bench
