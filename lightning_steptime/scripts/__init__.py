"""Runs a user's script, as ``python`` would or in a throwaway process, whose file writes are discarded.

Nothing here depends on Lightning.
"""
