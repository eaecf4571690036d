"""Operators that only move, pick or repeat values."""
