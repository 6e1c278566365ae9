"""Predicts a run's LR problems from its planned length and a copy of its scheduler that is stepped ahead of time."""
