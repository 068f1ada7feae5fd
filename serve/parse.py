"""specdec parse: PDFs and images to Markdown or Docling's JSON."""

import sys

from specdec.cli import main

if __name__ == "__main__":
    sys.exit(main(["parse", *sys.argv[1:]]))
