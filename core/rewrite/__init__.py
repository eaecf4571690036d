"""What fixes and passes are written with."""
