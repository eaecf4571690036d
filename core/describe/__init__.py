"""What a model is, and what changed between two. Nothing here runs a model."""
