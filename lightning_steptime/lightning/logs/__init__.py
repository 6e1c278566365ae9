"""Writes our metrics to Lightning's loggers, without disturbing the user's own."""
