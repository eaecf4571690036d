"""Changes of type, and quantized and packed data."""
