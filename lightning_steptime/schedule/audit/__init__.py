"""``audit-lr``: a logged LR curve against the intended one."""
