"""The judge of loss: what a model in a narrow type gives up, in each output's own terms."""
