"""Implements ``LRScheduleCheck``, which predicts a fit's LRs and compares them with those that it really uses."""
