"""Chain the parts of a model that writes text, and judge it by its tokens."""
