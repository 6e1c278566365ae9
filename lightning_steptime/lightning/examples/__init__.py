"""The small Lightning runs behind the `demo` and `selftest` commands."""
