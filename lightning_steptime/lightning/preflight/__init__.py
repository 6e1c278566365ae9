"""Implements ``check-lr``, which judges a script's schedule before the job is queued."""
