# @package _global_
# A drafter for granite-docling from the corpus that docs/documents.md describes, in ten minutes on one H200.
defaults:
  - override /target: granite-docling
  - override /drafter: dflash2

out: runs/docling-${drafter.kind}

data:
  path: data/manuals
  held_out: 160
  held_out_documents: [R-intro, developers-reference, fhs-3.0]
  excluded_documents: [R-lang, asymptote]  # for tuning
  max_train: null

drafter:
  full_head: true  # a new document has words that no training page has
  block_size: 16
  layers: 10  # at equal training time, deep and narrow drafts better than shallow and wide
  intermediate_size: 768
  kv_heads: 9  # the page reaches the block through these
  rope_theta: 1e9  # so that most of a head's channels can match a distant image token by content
  target_layer_ids: [1, 6, 10, 15, 19, 23, 27, 29]

engine:
  max_batch: 128
  max_len: 5312  # a page of 17 tiles, and the longest response

regenerate:
  max_batch: 224

train:
  steps: 7000
  tokens: 24576
  anchors: 768
  optimizer: muon
  learning_rate: 3e-3
  warmup: 0.02
  vocabulary: seen  # thousands of pages hold most tokens, and this makes a step cheaper
  feature_dropout: 0.1
  fp8_features: true
  log_every: 100

evaluate:
  batch_sizes: [1, 32]
  timed_prompts: 16
