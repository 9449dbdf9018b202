"""The factors of the domain gap, by their names in the study file."""

from synthtrial.datasets.repairs import background, boxes, classes, colour, detail, layout, size
from synthtrial.datasets.repairs.factor import Factor, StepFitter
from synthtrial.study.repairs import CONTROL

# `study.repairs` declares the same names, so that a study file is validated without importing OpenCV.
FACTORS_BY_NAME: dict[str, Factor] = {
    factor.name: factor
    for factor in (
        size.FACTOR,
        colour.FACTOR,
        detail.FACTOR,
        background.FACTOR,
        layout.FACTOR,
        boxes.FACTOR,
        classes.FACTOR,
    )
}


def get_step_fitter(step_name: str) -> StepFitter:
    """Returns the function that fits the step `step_name` of a chain, which is a factor's name or `CONTROL`."""
    if step_name == CONTROL:
        return background.fit_control
    return FACTORS_BY_NAME[step_name].fit_repair
