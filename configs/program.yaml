# How Hydra runs every command.
defaults:
  - _self_
  - override /hydra/job_logging: none
  - override /hydra/hydra_logging: none

hydra:
  output_subdir: null
  run:
    dir: ${hydra_folder:${out},${hydra.output_subdir},${hydra.job.chdir}}
  sweep:
    dir: ${home:${out}}
    subdir: ${job_name:${hydra.job.override_dirname}}
  job:
    name: ${hydra.job.config_name}
    config:
      override_dirname:
        exclude_keys: [out, overwrite]
  help:
    template: |
      ${hydra.help.header}

      Presets, chosen as group=name:

      $APP_CONFIG_GROUPS
      Keys, set as key=value. by_device gives the value on a CPU, then that on a GPU:

      $CONFIG
      With -m, key=a,b runs once for each value. --config-dir adds a folder of your own presets.
