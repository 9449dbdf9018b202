"""Controlled trials of training data for object detectors."""

__version__ = "0.3.0.dev0"
