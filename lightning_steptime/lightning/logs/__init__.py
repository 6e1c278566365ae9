"""Writes our metrics to Lightning's loggers, and leaves the user's own whole."""
