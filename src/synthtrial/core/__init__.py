"""Utilities for every layer: boxes, image and Parquet I/O, errors, leases, the cache and the results layout."""
