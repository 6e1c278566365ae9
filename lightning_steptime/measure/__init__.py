"""Timing a live fit."""
