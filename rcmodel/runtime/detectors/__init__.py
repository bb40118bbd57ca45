"""Detectors. Each monitors one signal and returns detections; none starts an action."""
