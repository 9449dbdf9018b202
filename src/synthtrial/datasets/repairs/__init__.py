"""Measures and repairs the sim-to-real domain gap, one factor at a time.

Each factor is a module that defines a `factor.Factor`, and `registry.FACTORS_BY_NAME` lists them. `pipeline` measures
the gaps and fits chains of repairs.
"""
