defaults:
  - presets
  - _self_
  - experiment: null

prompt: null  # one user message, whose answer is printed

engine:
  draft: auto  # chain, tree, or auto for whichever is fastest, no draft included

hydra:
  help:
    header: "specdec generate: decode a prompt, a file of prompts, images or PDFs."
