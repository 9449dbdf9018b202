"""Evaluates the stored detections of every detector with the same matching and metrics."""
