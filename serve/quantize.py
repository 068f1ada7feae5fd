"""specdec quantize: calibrate and write a mixed-precision checkpoint."""

import sys

from specdec.cli import main

if __name__ == "__main__":
    sys.exit(main(["quantize", *sys.argv[1:]]))
