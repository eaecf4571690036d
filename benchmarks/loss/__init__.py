"""How often the judge of loss is wrong."""
