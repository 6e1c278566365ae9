"""``selftest``: shows on the user's own device whether our numbers and findings are true."""

from lightning_steptime.cli.selftest.checks import run

__all__ = ["run"]
