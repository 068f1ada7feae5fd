# @package _global_
# The document recipe with other languages and varied pages. It is not yet measured: see docs/documents.md.
defaults:
  - docling-dflash2
  - _self_

out: runs/docling-wide

data:
  path: data/wide
  excluded_documents: [R-lang, asymptote, tuning/*, held-out/*]  # the other languages are evaluated apart
  max_train: 10000  # the features of these and their variants must fit on an H100 and its host
  variants: 0.3
  variant_kinds: [scan, scan, crop, scale]

regenerate:
  max_batch: 96  # the drafter has a cache too
  draft_after: 1500

train:
  steps: 9000
