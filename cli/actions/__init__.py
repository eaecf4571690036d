"""What `scan`, `patch`, `bench` and `demo` do once their arguments are read."""
