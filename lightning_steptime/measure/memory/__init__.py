"""How much memory a run uses, what holds it, and why it ran out."""
