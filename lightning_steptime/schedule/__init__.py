"""The LR check: plan, replay and rules, and the three ways in."""
