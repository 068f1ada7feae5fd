defaults:
  - presets
  - quant: search
  - _self_
  - experiment: null

evaluate:
  prompts: ${by_device:8,${data.held_out}}

hydra:
  help:
    header: "specdec quantize: calibrate and write a mixed-precision checkpoint."
