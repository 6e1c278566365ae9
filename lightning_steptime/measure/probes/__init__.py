"""The probes that work in any training loop. Each makes one kind of measurement."""
