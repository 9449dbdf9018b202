"""Runs the stages that the run store lacks, with the built-in training loop or an external trainer."""
