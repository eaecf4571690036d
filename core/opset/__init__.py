"""Move a model to another opset or IR version without changing what it computes."""
