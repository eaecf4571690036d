"""Reductions, searches and normalizations."""
