# @package _global_
# Trains docling-wide's drafter on to blocks of 32, and evaluates it with a tree.
defaults:
  - docling-wide
  - _self_

out: runs/docling-wide-32

data:
  max_train: 3000

drafter:
  path: runs/docling-wide
  block_size: 32

engine:
  draft: tree

regenerate:
  draft_after: null
  drafter: ${drafter.path}

train:
  seconds: null
  steps: 1500
  anchors: 384
  learning_rate: 1e-3
  feature_loss: 0  # its heads are not saved, and new ones would disturb a trained drafter
