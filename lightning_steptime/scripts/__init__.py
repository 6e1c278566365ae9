"""Runs a script of the user's, as ``python`` would or in a throwaway process. Nothing here knows Lightning."""
