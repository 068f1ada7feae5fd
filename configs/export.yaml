defaults:
  - presets
  - _self_
  - experiment: null

export:
  layout: dflash  # that of the DFlash authors, or speculators
  check: false  # only check the drafter as it is, and write nothing
  measure: true  # measure acceptance for the model card

hydra:
  help:
    header: "specdec export: write or check a drafter for another engine."
