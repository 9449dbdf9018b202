"""Registers the experiments that a study can run, and adds their runs to its design.

An experiment is one module that defines an `ExperimentType`. The packages that build, audit, train and resample do not
depend on any experiment. The Snakefile imports these modules, so they import Polars and SciPy only inside functions.
"""

from collections.abc import Iterator, Mapping
from dataclasses import replace
from itertools import product
from typing import TYPE_CHECKING, Any

from synthtrial.core.errors import UserError
from synthtrial.design.expansion import (
    build_average_contrasts,
    build_difference_contrasts,
    build_mean_contrasts,
    build_run,
)
from synthtrial.design.model import Design, ExperimentDesign, Run, RunName
from synthtrial.experiments import ablate, diagnose, worth
from synthtrial.experiments.plans import ExperimentPlan, ExperimentType
from synthtrial.study.experiments import Experiment
from synthtrial.study.regimes import Stage
from synthtrial.study.validation import MAX_RUN_COUNT

if TYPE_CHECKING:
    from synthtrial.datasets.store import DatasetStore

# Each key is the experiment's key in the study file.
EXPERIMENTS: Mapping[str, ExperimentType[Any, Any]] = {
    "worth": worth.EXPERIMENT,
    "ablate": ablate.EXPERIMENT,
    "diagnose": diagnose.EXPERIMENT,
}


def add_experiments(design: Design, dataset_store: "DatasetStore | None" = None) -> Design:
    """Returns `design` with the runs and contrasts of its experiments.

    These depend on the built datasets, so they are provisional without a `dataset_store`. The names of an experiment's
    regimes contain a dot, which that of a declared regime cannot.
    """
    runs = {name: run for name, run in design.runs.items() if name.regime in design.regimes}
    experiment_designs: dict[str, ExperimentDesign[object]] = {}
    for name, spec in design.experiments.items():
        try:
            plan = EXPERIMENTS[name].plan_experiment(spec, design, dataset_store)
        except UserError as error:
            raise UserError(f"{name}: {error}") from None
        experiment_runs = {run.name: run for run in _iter_runs(spec, plan, design)}
        contrasts = build_difference_contrasts(experiment_runs, plan.pairs)
        for names, pairs in plan.averages.items():
            contrasts += build_average_contrasts(experiment_runs, names, pairs)
        experiment_designs[name] = ExperimentDesign(contrasts, plan.notes, plan.is_provisional)
        runs |= experiment_runs
    if len(runs) > MAX_RUN_COUNT:
        raise UserError(f"With its experiments the study has {len(runs):,} runs, and the limit is {MAX_RUN_COUNT:,}.")
    return replace(design, runs=runs, means=build_mean_contrasts(runs), experiment_designs=experiment_designs)


def _iter_runs(spec: Experiment, plan: ExperimentPlan[object], design: Design) -> Iterator[Run]:
    """Yields the runs of `plan`. All train for the same number of steps, and are scored on the primary test set."""
    eval_sets: dict[str, list[str]] = {design.tests[0]: [design.tests[0]]}
    for name, detector in spec.select_detectors(design.detectors).items():
        steps = detector.resolve_steps(spec.steps, plan.image_count, len(design.classes))
        for (regime, build_mix), seed, fold in product(plan.regimes.items(), design.seeds, design.folds.numbers):
            mix = build_mix(seed, fold)
            stage = Stage(mix=mix, steps=steps) if len(mix) > 1 else Stage(train=list(mix), steps=steps)
            yield build_run(RunName(name, regime, seed, fold), [stage], eval_sets, design.folds)
