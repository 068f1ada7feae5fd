defaults:
  - presets
  - _self_
  - experiment: null

hydra:
  help:
    header: "specdec run: regenerate, train and evaluate in one go."
