# @package _global_
# For specdec compare: acceptance and speed of the two wide drafters, with trees and chains, on the held-out pages.
defaults:
  - docling-wide
  - _self_

out: runs/docling-wide-trees

evaluate:
  prompts: ${data.held_out}
  batch_sizes: [1]
  timed_prompts: 24

compare:
  drafters:
    - runs/docling-wide-32 label=Tree of 64 engine.draft=tree
    - runs/docling-wide-32 label=Tree of 32 engine.draft=tree engine.tree_nodes=32
    - runs/docling-wide-32 label=Tree of 64 alone engine.draft=tree engine.recycle=false
    - runs/docling-wide label=Chain of 16
    - runs/docling-wide-32 label=Tree of 32 alone engine.draft=tree engine.tree_nodes=32 engine.recycle=false
  data:
    - held-out label=English
