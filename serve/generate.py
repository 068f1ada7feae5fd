"""specdec generate: decode a prompt, a file of prompts, images or PDFs."""

import sys

from specdec.cli import main

if __name__ == "__main__":
    sys.exit(main(["generate", *sys.argv[1:]]))
