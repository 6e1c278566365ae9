"""How many updates and scheduler steps a run makes, and what explains a schedule of another length."""
