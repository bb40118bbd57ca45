"""Disturbances over time: their definitions, the simulated stream, and the statistics of a trial."""
