"""Runs a scheduler ahead of the training, where it cannot affect it."""
