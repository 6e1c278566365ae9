"""Measures a training loop. It depends on torch and on the protocols in ``loop.py``, and not on any framework."""
