"""The command line."""

from lightning_steptime.cli.parser import main

__all__ = ["main"]
