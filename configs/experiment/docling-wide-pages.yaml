# @package _global_
# For specdec compare: the time of a single page and the pages a second, on thirteen manuals that the drafter never saw.
defaults:
  - docling-wide
  - _self_

out: runs/docling-wide-pages

evaluate:
  prompts: 448
  batch_sizes: [1, 96]
  timed_prompts: 24

compare:
  drafters:
    - runs/docling-wide label=Block 16
  data:
    - ${data.path}/held-out/en label=Other manuals
