"""What a command works on: its flags, `pyproject.toml`, and the last run in this folder."""
