"""What a replayed schedule and a plan say about the run that lies ahead."""
