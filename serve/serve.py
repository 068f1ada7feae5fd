"""specdec serve: answer OpenAI's API over HTTP."""

import sys

from specdec.cli import main

if __name__ == "__main__":
    sys.exit(main(["serve", *sys.argv[1:]]))
