"""specdec evaluate: measure a drafter's acceptance, speed and losslessness."""

import sys

from specdec.cli import main

if __name__ == "__main__":
    sys.exit(main(["evaluate", *sys.argv[1:]]))
