"""The measurements that any training loop gets."""
