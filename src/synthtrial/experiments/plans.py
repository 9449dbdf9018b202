"""Defines the interface that each experiment implements."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, Generic, TypeVar

from synthtrial.design.model import Design, ExperimentDesign, NotesT_co
from synthtrial.study.experiments import Experiment
from synthtrial.study.references import DatasetReference

if TYPE_CHECKING:
    import polars as pl

    from synthtrial.datasets.store import DatasetStore
    from synthtrial.statistics.estimates import Estimator

SpecT = TypeVar("SpecT", bound=Experiment)
NotesT = TypeVar("NotesT")
RegimePair = tuple[str, str]  # (regime, baseline)
Mix = dict[DatasetReference, float]  # the sampling weight of each training dataset
MixFactory = Callable[[int, int | None], Mix]  # takes the seed and the fold
Row = dict[str, Any]  # a row of a table, by column name


@dataclass(frozen=True)
class ExperimentPlan(Generic[NotesT_co]):
    """Holds the regimes that an experiment trains, and the comparisons between them."""

    regimes: dict[str, MixFactory]
    pairs: list[RegimePair]
    image_count: int  # the training set size at which a detector's `epochs` are converted to the steps of every run
    notes: NotesT_co  # passed on as `ExperimentDesign.notes`
    is_provisional: bool
    averages: Mapping[RegimePair, list[RegimePair]] = field(default_factory=dict)  # named means of several pairs


@dataclass(frozen=True)
class ExperimentType(Generic[SpecT, NotesT]):
    """Holds the implementation of one experiment.

    Attributes:
        plan_experiment: Takes the experiment's keys, the design and the built datasets, and returns the plan. Without
            the datasets, it returns a provisional plan.
        build_table: Takes one detector's estimator, the experiment's design and the equivalence margin, and returns
            that detector's rows of the experiment's table.
        schema: The columns of that table.
    """

    plan_experiment: Callable[[SpecT, Design, "DatasetStore | None"], ExperimentPlan[NotesT]]
    build_table: Callable[["Estimator", ExperimentDesign[NotesT], float], "pl.DataFrame"]
    schema: Mapping[str, type]


def get_judged_estimate(row: Row) -> tuple[float | None, float | None, float | None]:
    """Returns the mean and the bounds, without rare classes, of `row` of the contrasts table.

    If all classes are rare, the mean includes them. An empty `row` gives None for all three.
    """
    mean = row.get("mean") if row.get("judged_mean") is None else row["judged_mean"]
    return mean, row.get("judged_low"), row.get("judged_high")
