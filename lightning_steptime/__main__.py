"""Runs the command line as ``python -m lightning_steptime``."""

import sys

from lightning_steptime.cli import main

if __name__ == "__main__":
    sys.exit(main())
