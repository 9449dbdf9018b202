"""Defines the data types of a design."""

from collections.abc import Collection, Iterator
from dataclasses import dataclass, field, replace
from typing import Generic, NamedTuple, Self, TypeVar

from synthtrial.design.folds import Folds
from synthtrial.design.purposes import Purpose
from synthtrial.study.conditions import Condition
from synthtrial.study.detector import Detector
from synthtrial.study.edge import Edge
from synthtrial.study.experiments import Experiment
from synthtrial.study.fields import Box
from synthtrial.study.leakage import Leakage
from synthtrial.study.operation import Operation
from synthtrial.study.references import DatasetReference
from synthtrial.study.regimes import Stage

NotesT_co = TypeVar("NotesT_co", covariant=True)


class RunName(NamedTuple):
    """Identifies a run. As text, it is the run's directory below `runs/`."""

    detector: str
    regime: str
    seed: int
    fold: int | None = None

    def __str__(self) -> str:
        fold_suffix = f"-fold-{self.fold}" if self.fold else ""
        return f"{self.detector}/{self.regime}/seed-{self.seed}{fold_suffix}"


class Run(NamedTuple):
    """Holds the training stages and evaluation sets of a run, with references that are resolved to its fold."""

    name: RunName
    stages: list[Stage]
    eval_sets: dict[str, list[DatasetReference]]  # Each evaluation set is the union of its references.


RunWeights = dict[RunName, float]


@dataclass(frozen=True)
class Contrast:
    """A contrast is a weighted sum of runs' scores, averaged over folds, with one replicate for each seed.

    Without a `baseline`, it is the score of one regime.
    """

    detector: str
    regime: str
    baseline: str | None
    replicates: list[RunWeights]

    def filter_replicates(self, runs: Collection[RunName]) -> Self:
        """Returns the contrast with only the replicates whose runs are all in `runs`."""
        return replace(self, replicates=[weights for weights in self.replicates if all(run in runs for run in weights)])

    @property
    def key(self) -> tuple[str, str, str | None]:
        """The detector, regime and baseline, which identify the contrast."""
        return self.detector, self.regime, self.baseline

    @property
    def runs(self) -> list[RunName]:
        """The runs of all replicates."""
        return [run for weights in self.replicates for run in weights]

    def iter_pairs(self) -> Iterator[tuple[RunName, RunName]]:
        """Yields each run of the regime with the baseline's run of the same seed and fold."""
        for run in self.runs:
            if run.regime == self.regime:
                yield run, run._replace(regime=str(self.baseline))


@dataclass(frozen=True)
class ExperimentDesign(Generic[NotesT_co]):
    """Holds what an experiment has added to the design."""

    contrasts: list[Contrast]
    notes: NotesT_co  # the data that the experiment's table needs beside the estimates, in a type of its own
    is_provisional: bool  # whether its runs depend on datasets that are not built yet


@dataclass(frozen=True)
class Design:
    """Holds a study's settings with all its datasets, runs and contrasts."""

    name: str
    classes: list[str]
    declared_datasets: dict[str, Operation]  # as in the study file
    datasets: dict[str, Operation]  # the datasets to build, including those of each fold
    folds: Folds
    seeds: list[int]
    purposes: dict[str, Purpose]  # by dataset, in build order
    detectors: dict[str, Detector]
    regimes: dict[str, list[Stage]]  # as declared; a run's stages name the datasets of its fold
    experiments: dict[str, Experiment]
    runs: dict[RunName, Run]
    means: list[Contrast]
    contrasts: list[Contrast]
    exported_runs: list[RunName]
    # A value is False if this study trains no detector on the set: it was used elsewhere, or is a repair's target.
    training_sets: dict[DatasetReference, bool]
    tests: list[DatasetReference]
    validation: DatasetReference | None
    constant_box: Box | None
    baseline: str | None
    margin: float
    effect: float
    supervision: list[tuple[DatasetReference, DatasetReference]]
    leakage: Leakage
    conditions: dict[str, Condition]
    edge: Edge | None
    runs_per_gpu: int
    experiment_designs: dict[str, ExperimentDesign[object]] = field(default_factory=dict)
    unfinished_runs: list[RunName] = field(default_factory=list)  # the runs that a partial report excludes

    @property
    def eval_sets(self) -> list[DatasetReference]:
        """The test sets, followed by the validation set if there is one."""
        return [*self.tests, *filter(None, [self.validation])]

    def get_training_sources(self, regime: str) -> list[DatasetReference]:
        """Returns the distinct datasets that `regime` trains on in any stage."""
        return list(dict.fromkeys(reference for stage in self.regimes[regime] for reference in stage.train))

    def exclude_runs(self, unfinished_runs: Collection[RunName]) -> Self:
        """Returns a copy of the design without `unfinished_runs`, for a partial report."""
        runs = {name: run for name, run in self.runs.items() if name not in unfinished_runs}
        return replace(self, runs=runs, unfinished_runs=sorted(unfinished_runs))
