"""The only code that knows Lightning's private parts, its two package names and its versions."""
