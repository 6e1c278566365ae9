"""Traces a few steps, to find the lines and submodules that cost the most."""
