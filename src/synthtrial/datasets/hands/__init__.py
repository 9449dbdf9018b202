"""Detects hands with MediaPipe, segments them, and composites them so that they hold an object."""
