"""Near-duplicate search: finds the same image, or a part of it, in two files. It is independent of datasets."""
