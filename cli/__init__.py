"""Arguments, prompts and rendering. The only package that prints."""
