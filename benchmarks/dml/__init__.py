"""Ask the real DirectML provider, under Wine, and compare its answers with opcheck's."""
