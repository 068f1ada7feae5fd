"""specdec export: write or check a drafter for another engine."""

import sys

from specdec.cli import main

if __name__ == "__main__":
    sys.exit(main(["export", *sys.argv[1:]]))
