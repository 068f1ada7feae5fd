# olmOCR 2, a Qwen2.5-VL, with the prompt and the page size that it was trained on.
defaults: [base, _self_]

path: allenai/olmOCR-2-7B-1025
page_edge: 1288
instruction: "Attached is one page of a document that you must process. Just return the plain text representation of
  this document as if you were reading it naturally. Convert equations to LateX and tables to HTML.\nIf there are any
  figures or charts, label them with the following markdown syntax ![Alt text describing the contents of the
  figure](page_startx_starty_width_height.png)\nReturn your output as markdown, with a front matter section on top
  specifying values for the primary_language, is_rotation_valid, rotation_correction, is_table, and is_diagram
  parameters.{image}"
