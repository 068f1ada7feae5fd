defaults:
  - common
  - target: granite-docling
  - drafter: dflash2
  - data: default
  - engine: default
  - _self_
  - experiment: null

documents: null  # PDFs, images or folders of them, which may also be given as plain words
pages: null  # which pages of each document, as in 1-3,7,10-; null: all
format: markdown  # markdown, or json for Docling's JSON
retries: [rescaled, cropped, halved]  # the ways in which a page that fails is shown again, in turn
min_f1: 0.5  # a page whose word F1 against its text layer is lower is tried again; 0 turns that off
out: parsed  # the folder to write to

engine:
  draft: auto  # chain, tree, or auto for whichever is fastest, no draft included
  max_batch: ${by_device:4,32}  # pages at once; on a CPU, more would only put off the first finished page

hydra:
  help:
    header: "specdec parse [file or folder ...]: PDFs and images to Markdown or Docling's JSON."
