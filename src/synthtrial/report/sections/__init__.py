"""The registry of sections: each page's headings, in order, with the functions that build their blocks."""

from synthtrial.report.page import Sections
from synthtrial.report.sections import (
    ablations,
    causes,
    classes,
    conditions,
    contrasts,
    curves,
    datasets,
    design,
    edge,
    errors,
    findings,
    fit,
    galleries,
    gaps,
    geometry,
    methods,
    mixtures,
    overview,
    power,
    scores,
    supervision,
    worth,
)

STUDY_SECTIONS: Sections = {
    "Summary": [overview.build_blocks],
    "Evidence": [
        contrasts.build_blocks,
        worth.build_blocks,
        causes.build_blocks,
        ablations.build_blocks,
        power.build_blocks,
    ],
    "Sim-to-real domain gap": [gaps.build_blocks],
    "Label audit and data leakage": [findings.build_blocks, supervision.build_blocks],
    "Datasets": [design.build_blocks, datasets.build_blocks],
    "Training fit": [fit.build_blocks],
    "Test results": [scores.build_blocks, mixtures.build_blocks],
    "Error analysis": [errors.build_blocks, geometry.build_blocks],
    "Classes": [classes.build_blocks],
    "Conditions": [conditions.build_blocks],
    "Fixes and regressions": [galleries.build_blocks],
    "Edge export": [edge.build_blocks],
    "Training curves": [curves.build_blocks],
    "Methods": [methods.build_blocks],
}
AUDIT_SECTIONS: Sections = {
    "Findings": [findings.build_blocks],
    "Sim-to-real domain gap": [gaps.build_blocks],
    "Label agreement": [supervision.build_blocks],
    "Datasets": [datasets.build_blocks],
}
