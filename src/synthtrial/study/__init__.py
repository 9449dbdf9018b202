"""Defines the models of the study file, and loads it with errors that name the line, the key and the fix."""
