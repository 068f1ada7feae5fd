# What the commands on a target begin with.
defaults:
  - common
  - target: smollm2
  - drafter: dflash2
  - data: default
  - engine: default
