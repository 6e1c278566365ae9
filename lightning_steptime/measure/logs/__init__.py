"""Turns measured steps into the metrics and charts that loggers get."""
