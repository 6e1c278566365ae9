import sys

from lightning_steptime.cli import main

if __name__ == "__main__":
    sys.exit(main())
