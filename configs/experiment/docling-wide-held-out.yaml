# @package _global_
# For specdec compare: docling-wide's drafter on the held-out pages, their scans and five other languages.
defaults:
  - docling-wide
  - _self_

out: runs/docling-wide-held-out

engine:
  exact: true  # so that both rows have the same text

evaluate:
  prompts: ${data.held_out}
  batch_sizes: [1]
  timed_prompts: 1  # this table is of acceptance

compare:
  drafters:
    - runs/docling-wide label=With recycling
    - runs/docling-wide label=DFlash2 alone engine.recycle=false
  data:
    - held-out label=English
    - held-out label=Scans evaluate.simulated_scans=true
    - ${data.path}/held-out/de label=German
    - ${data.path}/held-out/fr label=French
    - ${data.path}/held-out/ru label=Russian
    - ${data.path}/held-out/ja label=Japanese
    - ${data.path}/held-out/zh label=Chinese
