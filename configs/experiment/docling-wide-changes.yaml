# @package _global_
# For specdec compare: what each change of docling-wide adds, on the tuning documents. Run that recipe first.
defaults:
  - docling-wide
  - _self_

out: runs/docling-wide-changes

data:
  max_train: 1200

engine:
  exact: true  # so that every row has the same text
  recycle: false

regenerate:
  draft_after: null

train:
  seconds: null
  steps: 600
  even_anchors: false
  feature_loss: 0
  keep_loops: false

evaluate:
  prompts: 96
  batch_sizes: [1]
  timed_prompts: 1  # this table is of acceptance

compare:
  drafters:  # each adds to the one above
    - dflash2 label=Manuals data.train_documents=[manuals/*] data.variants=0
    - dflash2 label=Wide corpus data.variants=0
    - dflash2 label=Scans
    - dflash2 label=Even anchors train.even_anchors=true
    - dflash2 label=Feature loss and loops train.even_anchors=true train.feature_loss=16 train.keep_loops=true
    - runs/docling-wide label=Full size
    - runs/docling-wide label=Recycling engine.recycle=true
  data:
    - ${data.path}/manuals label=English data.held_out_documents=[R-lang,asymptote]
    - ${data.path}/manuals label=Scans data.held_out_documents=[R-lang,asymptote] evaluate.simulated_scans=true
    - ${data.path}/tuning label=Other languages
