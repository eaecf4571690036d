"""Check a patch: each replacement where it stands, and the whole model against its own noise."""
