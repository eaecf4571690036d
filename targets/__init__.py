"""A package for each target: its rules, their data and its builder."""
