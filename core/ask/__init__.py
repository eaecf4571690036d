"""Ask a real runtime about a model, find the nodes at fault, and cure them."""
