"""Function bodies, and operators with no relatives here."""
