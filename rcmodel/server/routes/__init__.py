"""The HTTP routes. Each module creates one router."""
