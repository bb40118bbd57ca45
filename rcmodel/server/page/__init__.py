"""The static files of the operator page."""
