"""specdec report: one HTML page from one or more runs."""

import sys

from specdec.cli import main

if __name__ == "__main__":
    sys.exit(main(["report", *sys.argv[1:]]))
