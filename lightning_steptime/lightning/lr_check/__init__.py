"""Checks what only the running fit shows of its LRs."""
