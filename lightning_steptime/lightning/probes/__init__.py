"""The probes that depend on Lightning's hooks and loops. A probe takes one kind of measurement of a run."""
