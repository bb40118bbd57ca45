"""The recipe for photographs: a frozen transformer, cached descriptors, and a cross-fitted head."""
