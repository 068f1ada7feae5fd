"""specdec bench: time the engine and its kernels, on random inputs."""

import sys

from specdec.cli import main

if __name__ == "__main__":
    sys.exit(main(["bench", *sys.argv[1:]]))
