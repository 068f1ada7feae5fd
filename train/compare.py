"""specdec compare: train several drafters, and measure each on several data sets."""

import sys

from specdec.cli import main

if __name__ == "__main__":
    sys.exit(main(["compare", *sys.argv[1:]]))
