"""Planning, running and resuming the jobs of a stress test, and writing its output directory."""
