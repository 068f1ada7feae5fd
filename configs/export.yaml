defaults:
  - presets
  - _self_
  - experiment: null

export:
  layout: null  # speculators, or the method's own, which null means: dflash for DFlash, and flat for the others
  check: false  # only check the drafter as it is, and write nothing
  measure: true  # measure acceptance for the model card

hydra:
  help:
    header: "specdec export: write or check a drafter for another engine."
