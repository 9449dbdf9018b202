"""Expands a study into its design: the datasets, runs and contrasts as plain data."""
