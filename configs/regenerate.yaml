defaults:
  - presets
  - _self_
  - experiment: null

hydra:
  help:
    header: "specdec regenerate: the target answers the training prompts."
