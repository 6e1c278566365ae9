"""Replays a scheduler: runs a copy of it ahead of the training, in a way that cannot affect the training."""
