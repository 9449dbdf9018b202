"""Checks datasets before training: data leakage, label quality and provenance."""
