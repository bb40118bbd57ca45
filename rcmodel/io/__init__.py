"""Atomic files, tensor files, tables and JSON."""
