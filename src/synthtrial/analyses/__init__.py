"""Scores the runs, and analyzes their stored detections by error type, geometry, image and condition."""
