"""The results of a stress test, their limits, and the stored format."""
