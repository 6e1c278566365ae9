"""``check-lr``: a script's schedule, judged before the job is queued."""
