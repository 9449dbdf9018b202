"""Defines the study keys of the operations that reduce the domain gap between a synthetic dataset and real images."""

from collections.abc import Iterable
from typing import Annotated, ClassVar, Literal, get_args

from pydantic import Field

from synthtrial.study.fields import Reference, Seed, UniqueList, make_case_insensitive
from synthtrial.study.operation import Operation

FactorName = Literal["size", "colour", "detail", "background", "layout", "boxes", "classes"]
FACTORS: tuple[str, ...] = get_args(FactorName)
Factor = Annotated[FactorName, make_case_insensitive(*FACTORS)]
# Sizes are measured from boxes, zooming changes the layout, and pasting changes colors and detail.
REPAIR_ORDER = ("boxes", "size", "layout", "background", "colour", "detail", "classes")
DEFAULT_IMGSZ = 640
RECIPE_FILE_NAME = "recipe.json"  # the settings of a `Diagnosis`, stored beside its tables
CONTROL = "control"  # the step that replaces `background` in its control trial
# These are the names of the datasets that `diagnose` creates.
DIAGNOSIS = "diagnosis"
REPAIRED = "repaired"


class Repair(Operation):
    """Adapts a synthetic dataset to the statistics of real training images, to reduce the sim-to-real domain gap."""

    reference_fields: ClassVar = ("repair", "toward")
    heavy: ClassVar = True

    repair: Reference
    """The synthetic dataset to adapt."""
    toward: Reference
    """The real images of the target domain. Never use validation or test images."""
    factors: UniqueList[Factor] | None = None
    """The factors to repair. Default: all in which the two datasets measurably differ."""
    imgsz: Annotated[int, Field(ge=64, le=4096)] = DEFAULT_IMGSZ
    """The detector's input size in pixels. Images are measured and rewritten at this size."""
    seed: Seed = 0
    """The random seed of the repairs."""


class Diagnosis(Operation):
    """Holds every repaired dataset that `diagnose` trains on, each as a split. A study file cannot declare it."""

    reference_fields: ClassVar = ("diagnosis", "toward")
    heavy: ClassVar = True

    diagnosis: Reference
    """The synthetic dataset to adapt."""
    toward: Reference
    """The real images of the target domain."""
    factors: list[Factor] | None
    """The factors to test, or None for all in which the two datasets measurably differ."""
    imgsz: int
    """The image size in pixels at which images are measured and rewritten."""
    seed: Seed = 0
    """The random seed of the repairs."""


RepairOperation = Repair | Diagnosis
Chain = tuple[str, ...]  # the steps of a repair: factors, or `CONTROL`


def format_chain(chain: Iterable[str]) -> str:
    """Returns the name of `chain`, such as `size+colour`."""
    return "+".join(chain)


def remove_factor(chain: Chain, factor: str) -> Chain:
    """Returns `chain` without `factor`."""
    return tuple(step for step in chain if step != factor)


def replace_with_control(chain: Chain) -> Chain:
    """Returns `chain` with `CONTROL` instead of `background`."""
    return tuple(step.replace("background", CONTROL) for step in chain)


def list_trials(factors: Iterable[str]) -> list[Chain]:
    """Returns the distinct, non-empty chains that test `factors`.

    They are each factor alone, all factors, all but each factor, and all with the control instead of `background`.
    """
    full_chain = tuple(factors)
    single_chains = [(factor,) for factor in full_chain]
    leave_one_out_chains = [remove_factor(full_chain, factor) for factor in full_chain]
    chains = [*single_chains, full_chain, *leave_one_out_chains, replace_with_control(full_chain)]
    return list(dict.fromkeys(chain for chain in chains if chain))


def get_step_factor(step: str) -> str:
    """Returns the factor that `step` of a chain belongs to."""
    return "background" if step == CONTROL else step
