"""What only the running fit shows of its LRs."""
