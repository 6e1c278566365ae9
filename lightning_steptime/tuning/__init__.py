"""Implements `tune`, which tries faster settings in short runs of a script, and `run --set`, which applies them.

Only ``measuring.py`` and ``applying.py`` import torch, and only once the script has, since it may first set variables.
"""
