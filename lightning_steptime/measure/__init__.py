"""Measures a training loop. It knows torch and the description in ``loop.py``, and no framework."""
