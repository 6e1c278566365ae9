"""Implements `tune`, which tries faster settings in short runs of a script, and `run --set`, which applies them.

Only ``trial_process.py``, ``stopwatch.py`` and ``applying.py`` import torch. They are imported once the script has
imported it, since the script may first set environment variables that torch reads.
"""
