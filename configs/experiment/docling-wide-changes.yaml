# @package _global_
# For specdec compare: what each change of docling-wide adds, on the tuning documents, at two fifths of its pages.
defaults:
  - docling-wide
  - _self_

out: runs/docling-wide-changes

data:
  max_train: 4000

regenerate:
  draft_after: 1000

train:
  steps: 2000

evaluate:
  prompts: 96
  batch_sizes: [1]
  timed_prompts: 2  # this table is of acceptance

compare:
  drafters:  # each adds one change to the one above
    - dflash2 label=Manuals data.train_documents=[manuals/*] data.max_train=3000 data.variants=0
    - dflash2 label=More pages data.train_documents=[manuals/*] data.variants=0
    - dflash2 label=Wide corpus data.variants=0
    - dflash2 label=Variants
    - dflash2 label=Loops train.keep_loops=true
  data:
    - ${data.path}/manuals label=English data.held_out_documents=[R-lang,asymptote]
    - ${data.path}/manuals label=Scans data.held_out_documents=[R-lang,asymptote] evaluate.simulated_scans=true
    - ${data.path}/tuning/de label=German
    - ${data.path}/tuning/fr label=French
    - ${data.path}/tuning/ru label=Russian
    - ${data.path}/tuning/ja label=Japanese
    - ${data.path}/tuning/zh label=Chinese
