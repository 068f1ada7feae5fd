defaults:
  - presets
  - _self_
  - experiment: null

hydra:
  help:
    header: "specdec evaluate: measure a drafter's acceptance, speed and losslessness."
