"""The measurements that depend on Lightning's hooks and loops."""
