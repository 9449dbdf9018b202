"""The run store: the key of each stage of a run, and the files that are stored under that key."""
