"""specdec train: train a drafter on the target's responses and features."""

import sys

from specdec.cli import main

if __name__ == "__main__":
    sys.exit(main(["train", *sys.argv[1:]]))
