"""Turns measured steps into the points and charts that loggers get."""
