"""Expands a study's regimes, seeds and folds into the runs and contrasts of its design."""

from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from itertools import product

from synthtrial.design.folds import Folds
from synthtrial.design.model import Contrast, Design, Run, RunName, RunWeights
from synthtrial.design.purposes import find_dependencies, infer_purposes
from synthtrial.study.fields import Box
from synthtrial.study.model import TRAINING_EVAL_SET, Study
from synthtrial.study.operation import Operation
from synthtrial.study.references import DatasetReference
from synthtrial.study.regimes import Stage
from synthtrial.study.repairs import Repair
from synthtrial.study.selections import Template


def build_design(study: Study) -> Design:
    """Returns the design of `study`, without the runs of its experiments, which `synthtrial.experiments` adds."""
    folds = Folds.from_study(study)
    datasets: dict[str, Operation] = {}
    for name, spec in study.all_datasets.items():
        datasets |= folds.expand_operation(name, spec)
    runs = {run.name: run for run in _iter_runs(study, folds)}
    training_sets = _collect_training_sets(study, folds, datasets, runs.values())
    eval_sets = [reference for name in (*study.test, study.validation) if name for reference in folds.resolve_all(name)]
    supervision = _resolve_supervision(study, folds)
    supervised_sets = [reference for pair in supervision for reference in pair]
    baseline_pairs = [(name, study.baseline) for name in study.regimes if study.baseline and name != study.baseline]
    return Design(
        name=study.name,
        classes=study.classes,
        declared_datasets=study.datasets,
        datasets=datasets,
        folds=folds,
        seeds=study.seeds,
        purposes=infer_purposes(datasets, eval_sets, list(training_sets), supervised_sets),
        detectors=study.detectors,
        regimes={name: regime.all_stages for name, regime in study.regimes.items()},
        experiments=study.experiments,
        runs=runs,
        means=build_mean_contrasts(runs),
        contrasts=build_difference_contrasts(runs, dict.fromkeys([*baseline_pairs, *study.contrasts])),
        exported_runs=_select_exported_runs(study, runs),
        training_sets=training_sets,
        tests=study.test,
        validation=study.validation,
        constant_box=_find_constant_box(study),
        baseline=study.baseline,
        margin=study.margin,
        effect=study.effect,
        supervision=supervision,
        leakage=study.leakage,
        conditions=study.conditions,
        edge=study.edge,
        runs_per_gpu=study.runs_per_gpu,
    )


def build_mean_contrasts(runs: Iterable[RunName]) -> list[Contrast]:
    """Returns a contrast without a baseline, which is a mean score, for each detector and regime in `runs`."""
    runs_by_regime: dict[tuple[str, str], dict[int, list[RunName]]] = defaultdict(lambda: defaultdict(list))
    for run in runs:
        runs_by_regime[run.detector, run.regime][run.seed].append(run)
    contrasts = []
    for (detector, regime), runs_by_seed in runs_by_regime.items():
        replicates = [dict.fromkeys(runs_by_seed[seed], 1.0) for seed in sorted(runs_by_seed)]
        contrasts.append(Contrast(detector, regime, None, replicates))
    return contrasts


def build_difference_contrasts(runs: Collection[RunName], pairs: Iterable[tuple[str, str]]) -> list[Contrast]:
    """Returns a contrast for each (regime, baseline) in `pairs` and each detector, paired on their seeds in `runs`."""
    means_by_regime: dict[str, list[Contrast]] = defaultdict(list)
    for mean in build_mean_contrasts(runs):
        means_by_regime[mean.regime].append(mean)
    contrasts = []
    for regime, baseline in pairs:
        for mean in means_by_regime[regime]:
            replicates = [_subtract_baseline(weights, baseline) for weights in mean.replicates]
            contrasts.append(Contrast(mean.detector, regime, baseline, replicates).filter_replicates(runs))
    return [contrast for contrast in contrasts if contrast.replicates]


def build_average_contrasts(
    runs: Collection[RunName], names: tuple[str, str], pairs: Sequence[tuple[str, str]]
) -> list[Contrast]:
    """Returns, for each detector in `runs`, the mean of the differences of `pairs`.

    `names` are the regime and baseline names of the results. All regimes in `pairs` must have the same seeds.
    """
    differences = build_difference_contrasts(runs, pairs)
    contrasts = []
    for detector in dict.fromkeys(difference.detector for difference in differences):
        term_replicates = [difference.replicates for difference in differences if difference.detector == detector]
        replicates = [_compute_mean_weights(terms, len(pairs)) for terms in zip(*term_replicates, strict=True)]
        contrasts.append(Contrast(detector, *names, replicates))
    return contrasts


def build_run(name: RunName, stages: Sequence[Stage], eval_sets: Mapping[str, Sequence[str]], folds: Folds) -> Run:
    """Returns the run `name`, with the references in `stages` and `eval_sets` resolved to its fold among `folds`."""
    resolved_sets = {}
    for set_name, references in eval_sets.items():
        resolved_sets[set_name] = [folds.resolve_reference(reference, name.fold) for reference in references]
    return Run(name, [folds.resolve_stage(stage, name.fold) for stage in stages], resolved_sets)


def _subtract_baseline(weights: RunWeights, baseline: str) -> RunWeights:
    return weights | {run._replace(regime=baseline): -1 for run in weights}


def _compute_mean_weights(terms: Iterable[RunWeights], term_count: int) -> RunWeights:
    mean_weights: RunWeights = {}
    for weights in terms:
        for run, weight in weights.items():
            mean_weights[run] = mean_weights.get(run, 0) + weight / term_count
    return mean_weights


def _iter_runs(study: Study, folds: Folds) -> Iterator[Run]:
    shared_sets: dict[str, list[DatasetReference]] = {name: [name] for name in study.test if name}
    if study.validation and any(study.validation in (condition.of or ()) for condition in study.conditions.values()):
        shared_sets[study.validation] = [study.validation]
    for detector, (name, regime) in product(study.detectors, study.regimes.items()):
        if detector not in study.get_regime_detectors(name):
            continue
        stages = regime.all_stages
        eval_sets = dict(shared_sets)
        if stages:
            eval_sets[TRAINING_EVAL_SET] = stages[-1].train
        for seed, fold in product(study.get_regime_seeds(name), folds.numbers):
            yield build_run(RunName(detector, name, seed, fold), stages, eval_sets, folds)


def _collect_training_sets(
    study: Study, folds: Folds, datasets: Mapping[str, Operation], runs: Iterable[Run]
) -> dict[DatasetReference, bool]:
    """Returns `Design.training_sets`."""
    training_sets: dict[DatasetReference, bool] = {}
    declared_stages = [stage for regime in study.regimes.values() for stage in regime.all_stages]
    for stage in declared_stages:
        for reference in stage.train:
            training_sets |= dict.fromkeys(folds.resolve_all(reference), False)
    for run in runs:
        if study.detectors[run.name.detector].trains:
            training_sets |= {reference: True for stage in run.stages for reference in stage.train}
    for experiment in study.experiments.values():
        for _, reference in experiment.get_references():
            training_sets |= dict.fromkeys(folds.resolve_all(reference), True)
    # A repair fits its target images without copying their pixels, so only this lets the audit find a test image there.
    for name in find_dependencies(datasets, list(training_sets)):
        spec = datasets[name]
        if isinstance(spec, Repair):
            training_sets.setdefault(spec.toward, False)
    return training_sets


def _resolve_supervision(study: Study, folds: Folds) -> list[tuple[DatasetReference, DatasetReference]]:
    pairs = [
        (folds.resolve_reference(labels, fold), folds.resolve_reference(ground_truth, fold))
        for (labels, ground_truth), fold in product(study.supervision, folds.numbers)
    ]
    return list(dict.fromkeys(pairs))


def _find_constant_box(study: Study) -> Box | None:
    boxes = [detector.fixed_box for detector in study.detectors.values()]
    boxes += [spec.box for spec in study.datasets.values() if isinstance(spec, Template)]
    return next(filter(None, boxes), None)


def _select_exported_runs(study: Study, runs: Iterable[RunName]) -> list[RunName]:
    edge = study.edge
    if not edge:
        return []
    return [
        run
        for run in runs
        if run.regime in edge.regimes
        and run.fold in (None, 1)
        and run.detector in (edge.detectors or study.detectors)
        and study.detectors[run.detector].can_export
        and run.seed in (edge.seeds or study.get_regime_seeds(run.regime)[:1])
    ]
