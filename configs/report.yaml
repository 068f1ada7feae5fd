defaults:
  - program
  - _self_

runs: null  # folders of runs, sweeps or comparisons, which may also be given as plain words; null: `out`
out: ${report_folder:${runs}}  # gets report.html; by default the one folder given, and otherwise runs
max_outputs: 256  # the most outputs to show of each run
max_tokens: 600000  # of the outputs of all runs, which share them evenly
max_pages: 24  # page images, of the first outputs and the worst

data:
  path: null  # the documents, if they are no longer where they were parsed
target:
  path: null  # whose tokenizer to use where eval.json has only token ids; null: the target that it names

hydra:
  help:
    header: "specdec report [folder ...]: one HTML page from one or more runs."
