"""Finds the errors in a study file that are visible only in its runs."""

from collections.abc import Iterator

from synthtrial.design.model import Design, Run
from synthtrial.study.detector import DetectorUsage
from synthtrial.study.edge import Edge
from synthtrial.study.model import TRAINING_EVAL_SET, Study
from synthtrial.study.validation import StudyError


def find_design_errors(study: Study, design: Design) -> Iterator[StudyError]:
    """Yields the errors in the detectors, contrasts and exports of `study`, given its `design`."""
    yield from _check_detectors(design)
    pairs = {(contrast.regime, contrast.baseline) for contrast in design.contrasts}
    for index, (regime, baseline) in enumerate(study.contrasts):
        if regime == baseline:
            yield ("contrasts", index), f"the regime '{regime}' cannot be compared with itself"
        elif (regime, baseline) not in pairs:
            yield ("contrasts", index), f"'{regime}' and '{baseline}' share no detector and seed, so cannot be paired"
    if design.edge:
        yield from _check_edge(design, design.edge)


def _check_detectors(design: Design) -> Iterator[StudyError]:
    detectors = list(design.detectors.items())
    for index, (name, detector) in enumerate(detectors):
        runs = [run for run in design.runs.values() if run.name.detector == name]
        if not runs:
            yield ("detectors", name), "no regime uses this detector. Add it to a regime's detectors, or remove it"
            continue
        for key, message in detector.find_errors(_describe_usage(design, runs)):
            yield ("detectors", name, key), message
        for other_name, other in detectors[:index]:
            if detector.is_duplicate_of(other, len(design.classes)):
                message = f"the device is not part of a run's key, so this detector duplicates '{other_name}'"
                yield ("detectors", name, "device"), message


def _describe_usage(design: Design, runs: list[Run]) -> DetectorUsage:
    """Returns how `design` uses the detector of `runs`."""
    stages_by_regime = {run.name.regime: run.stages for run in runs}
    fold_count = len(design.folds.numbers)
    counts = {
        "regime": len(stages_by_regime),
        "seed": len(runs) / len(stages_by_regime) / fold_count,
        "fold": fold_count,
        "dataset": len(set(runs[0].eval_sets) - {TRAINING_EVAL_SET}),
    }
    varying = {name for name, count in counts.items() if count > 1}
    return DetectorUsage(design.classes, list(stages_by_regime.values()), bool(design.validation), varying)


def _check_edge(design: Design, edge: Edge) -> Iterator[StudyError]:
    runs = design.exported_runs
    for regime in edge.regimes:
        if not any(run.regime == regime for run in runs):
            hint = "Only detectors of type ultralytics are exported: check the regime's detectors and seeds"
            yield ("edge", "regimes"), f"'{regime}' has no run to export. {hint}"
        elif edge.calibration == "train" and not design.regimes[regime]:
            hint = "Give it `train`, or set calibration: validation"
            yield ("edge", "regimes"), f"'{regime}' has no training images to calibrate INT8 on. {hint}"
    if runs:
        for key, field in (("seeds", "seed"), ("detectors", "detector")):
            for value in getattr(edge, key) or []:
                if not any(getattr(run, field) == value for run in runs):
                    yield ("edge", key), f"none of the exported regimes has a run with {field} {value!r}. Remove it"
    if edge.calibration == "validation" and not design.validation:
        yield ("edge", "calibration"), "'validation' requires the top-level key `validation`"
