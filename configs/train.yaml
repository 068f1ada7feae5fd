defaults:
  - presets
  - _self_
  - experiment: null

hydra:
  help:
    header: "specdec train: train a drafter on the target's responses and features."
