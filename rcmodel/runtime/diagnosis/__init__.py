"""Diagnosis: from detections to a cause."""
