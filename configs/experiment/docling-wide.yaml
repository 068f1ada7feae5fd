# @package _global_
# The document recipe with more books, other languages and scans, sized for 20 minutes on one H100: see docs/documents.md.
defaults:
  - docling-dflash2
  - _self_

out: runs/docling-wide

data:
  path: data/wide
  excluded_documents: [R-lang, asymptote, tuning/*, held-out/*]  # the other languages are evaluated apart
  max_train: 14000  # the features of these and their scans must fit on an H100 and a host of 128 GB
  variants: 0.15
  variant_kinds: [scan]

engine:
  recycle: true

regenerate:
  max_batch: 80  # the drafter has a cache too, and the features need the room
  draft_after: 1500

train:
  seconds: 540
  even_anchors: true
  feature_loss: 16
  keep_loops: true
