"""Code that several benchmarks use. Nothing here is a command."""
