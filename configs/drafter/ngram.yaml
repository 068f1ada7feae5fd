# A baseline that needs no training: what followed the newest tokens the last time that they came.
defaults: [dflash2, _self_]

kind: ngram
block_size: 8
options:
  longest: 4  # the most tokens that a match may have
  shortest: 1  # the fewest that it must have
