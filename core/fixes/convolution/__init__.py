"""Conv and its relatives."""
