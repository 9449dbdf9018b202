"""Measures the domain gap between two sample sets in one factor, and tests whether it exceeds the sampling error."""

from typing import NamedTuple

import numpy as np

from synthtrial.core.boxes import Floats
from synthtrial.datasets.repairs.factor import Factor, Measure, SampleSet

BOOTSTRAP_DRAW_COUNT = 100
MIN_STANDARD_ERRORS = 3


class Gap(NamedTuple):
    """The result of one measure. The fields are the first columns of the table of gaps."""

    factor: str
    measure: str
    synthetic: float
    real: float
    difference: float  # in multiples of the measure's threshold
    differs: bool
    finding: str


def measure_gaps(factor: Factor, synthetic: SampleSet, real: SampleSet) -> list[Gap]:
    """Returns the gaps between `synthetic` and `real` in the measures of `factor` that have a finite value.

    The significant gaps come first, then the others, each in descending order of `difference`.
    """
    synthetic_features = synthetic.get_features(factor)
    real_features = real.get_features(factor)
    synthetic_means = _bootstrap_means(synthetic_features)
    real_means = _bootstrap_means(real_features)
    gaps = []
    with np.errstate(all="ignore"):
        for measure in factor.build_measures(synthetic_features.sum(0), real_features.sum(0), synthetic.classes):
            synthetic_value = float(measure.compute_value(synthetic_means[0]))
            real_value = float(measure.compute_value(real_means[0]))
            distance = abs(_compute_distance(measure, np.array(synthetic_value), np.array(real_value)))
            if not np.isfinite(distance):
                continue
            difference = float(distance / (np.log(measure.threshold) if measure.is_ratio else measure.threshold))
            differs = difference >= 1 and bool(
                distance >= MIN_STANDARD_ERRORS * _estimate_standard_error(measure, synthetic_means, real_means)
            )
            finding = measure.describe_gap(synthetic_value, real_value)
            gaps.append(Gap(factor.name, measure.name, synthetic_value, real_value, difference, differs, finding))
    return sorted(gaps, key=lambda gap: (not gap.differs, -gap.difference))


def _bootstrap_means(features: Floats) -> Floats:
    """Returns the mean of `features` in row 0, and then the means of a Bayesian bootstrap.

    Unlike the ordinary bootstrap, it never drops a rare class from a draw.
    """
    weights = np.random.default_rng(0).exponential(size=(1 + BOOTSTRAP_DRAW_COUNT, len(features)))
    weights[0] = 1
    return np.tensordot(weights / weights.sum(1, keepdims=True), features, 1)


def _compute_distance(measure: Measure, values: Floats, reference: Floats) -> Floats:
    return np.log(values / reference) if measure.is_ratio else values - reference


def _estimate_standard_error(measure: Measure, synthetic_means: Floats, real_means: Floats) -> float:
    deviations = []
    for means in (synthetic_means, real_means):
        values = np.array([measure.compute_value(mean) for mean in means[1:]])
        deviations.append(_compute_distance(measure, values, values[0]).std())
    return float(np.hypot(*deviations))
