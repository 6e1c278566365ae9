"""The adapter for Lightning, in either of its packages: the two callbacks and all that knows a Trainer."""
