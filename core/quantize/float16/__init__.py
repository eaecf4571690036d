"""Float16: what it cannot hold, how that is repaired, and the conversion to it."""
