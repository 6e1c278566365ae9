"""The adapter for Lightning, in either of its packages: the two callbacks, and all code that uses a Trainer."""
