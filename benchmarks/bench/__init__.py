"""Checks of `opcheck bench` itself."""
