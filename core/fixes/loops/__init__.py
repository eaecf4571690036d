"""Loop, Scan and the recurrent operators."""
