defaults:
  - presets
  - _self_
  - experiment: null

prompt: null  # one user message, whose answer is printed

engine:
  draft: auto  # so that a drafter off its workload costs next to nothing

hydra:
  help:
    header: "specdec generate: decode a prompt, a file of prompts, images or PDFs."
