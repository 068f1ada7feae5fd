"""specdec run: regenerate, train and evaluate in one go."""

import sys

from specdec.cli import main

if __name__ == "__main__":
    sys.exit(main(["run", *sys.argv[1:]]))
