"""specdec regenerate: the target answers the training prompts."""

import sys

from specdec.cli import main

if __name__ == "__main__":
    sys.exit(main(["regenerate", *sys.argv[1:]]))
