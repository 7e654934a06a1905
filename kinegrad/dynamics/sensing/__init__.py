"""What sensors read. `readings.py` has them all, and the other files serve one kind each."""
