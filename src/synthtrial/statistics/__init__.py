"""Computes confidence intervals, verdicts, confounds and power analyses."""
