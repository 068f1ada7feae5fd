defaults:
  - presets
  - _self_
  - experiment: null

out: runs/${run_name:${target.path},${data.path}}-compare
hints: false  # the table has no figure with hints; true puts them in each cell's eval.json

compare:  # an entry is a name and then any keys of its own, as in "dflash2 label=Small drafter.layers=1"
  drafters: [dflash2, ngram]  # presets, trained drafters' folders or file.py:Class; differences are from the first
  data: null  # to evaluate on: files, folders, presets or held-out; null: held-out, which is that part of `data`
  temperatures: null  # null: sampling.temperature
  seeds: null  # of training and of sampling; null: `seed`

evaluate:
  prompts: ${by_device:${data.held_out},null}  # how many prompts of each set to decode; null: all
  batch_sizes: [1]

hydra:
  help:
    header: "specdec compare: train several drafters, and measure each on several data sets."
