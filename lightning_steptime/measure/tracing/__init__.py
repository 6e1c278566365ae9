"""What is looked at now and then: traced steps, loader workers, the causes of drift, and hangs."""
