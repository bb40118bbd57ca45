"""The measurements of a stress test other than its scenarios. Each returns plain data that a job cache can store."""
