"""Validates what spans several keys of a study: names, references, cycles, and settings that depend on each other."""

from collections.abc import Collection, Iterable, Iterator, Mapping
from graphlib import CycleError, TopologicalSorter

from synthtrial.core.errors import suggest_choice
from synthtrial.study.model import ALL_CLASSES, TRAINING_EVAL_SET, Study
from synthtrial.study.operation import Operation
from synthtrial.study.references import DatasetReference
from synthtrial.study.repairs import DIAGNOSIS, REPAIRED
from synthtrial.study.splitting import Split

KeyPath = tuple[str | int, ...]
StudyError = tuple[KeyPath, str]  # the key, and the message
MAX_RUN_COUNT = 20_000


def get_build_order(datasets: Mapping[str, Operation]) -> list[str]:
    """Returns the names of `datasets` in topological order, each after the datasets that it is built from."""
    graph: dict[str, list[str]] = {
        name: [source.dataset for _, source in spec.get_references()] for name, spec in datasets.items()
    }
    return list(TopologicalSorter(graph).static_order())


def find_fold_dependent_datasets(study: Study) -> list[str]:
    """Returns the names of the splits of `study` that have folds or repeats, and of all datasets built from them."""
    datasets = study.all_datasets
    dependent_names: list[str] = []
    for name in get_build_order(datasets):
        spec = datasets[name]
        has_folds = isinstance(spec, Split) and spec.fold_count
        if has_folds or any(source.dataset in dependent_names for _, source in spec.get_references()):
            dependent_names.append(name)
    return dependent_names


def find_study_errors(study: Study) -> Iterator[StudyError]:
    """Yields the errors of `study` that involve more than one key."""
    name_errors = [*_check_reserved_names(study), *_check_names(study), *_check_references(study)]
    yield from name_errors
    # The other checks look names up, and that of folds needs a graph without cycles.
    if not name_errors:
        yield from list(_check_cycles(study)) or _check_folds(study)
        yield from _check_regimes(study)


def _check_known_name(key: KeyPath, description: str, name: str, choices: Collection[str]) -> Iterator[StudyError]:
    if name not in choices:
        yield key, f"there is no {description} '{name}'. {suggest_choice(name, choices)}"


def _check_case_collisions(key: str, names: Iterable[str]) -> Iterator[StudyError]:
    first_spellings: dict[str, str] = {}
    for name in names:
        first_spelling = first_spellings.setdefault(name.casefold(), name)
        if first_spelling != name:
            yield (key,), f"'{first_spelling}' and '{name}' differ only in letter case. Rename one"


def _check_reserved_names(study: Study) -> Iterator[StudyError]:
    for key in ("datasets", "detectors", "regimes"):
        yield from _check_case_collisions(key, getattr(study, key))
    if ALL_CLASSES in study.classes:
        yield ("classes",), f"'{ALL_CLASSES}' is reserved for the mean over classes. Rename it with class_map"
    if TRAINING_EVAL_SET in (*study.test, study.validation):
        yield ("test",), f"'{TRAINING_EVAL_SET}' is reserved for a regime's training labels. Rename the dataset"
    if study.diagnose:
        for name in study.datasets:
            if name.casefold() in (DIAGNOSIS, REPAIRED):
                yield ("datasets", name), f"'{name}' is reserved for a dataset that `diagnose` creates. Rename it"


def _check_names(study: Study) -> Iterator[StudyError]:
    if study.baseline is not None:
        yield from _check_known_name(("baseline",), "regime", study.baseline, study.regimes)
    for index, pair in enumerate(study.contrasts):
        for name in pair:
            yield from _check_known_name(("contrasts", index), "regime", name, study.regimes)
    eval_sets = [*study.test, *filter(None, [study.validation])]
    for name, condition in study.conditions.items():
        for source in condition.of or []:
            yield from _check_known_name(("conditions", name, "of"), "test or validation set", source, eval_sets)
    for name, regime in study.regimes.items():
        for detector in regime.detectors or []:
            yield from _check_known_name(("regimes", name, "detectors"), "detector", detector, study.detectors)
    trainable_names = [name for name, spec in study.detectors.items() if spec.trains]
    for name, experiment in study.experiments.items():
        for detector in experiment.detectors or []:
            yield from _check_known_name((name, "detectors"), "trainable detector", detector, trainable_names)
        if not trainable_names:
            yield (name,), "an experiment needs a trainable detector"
    if study.edge:
        exportable_names = [name for name, spec in study.detectors.items() if spec.can_export]
        for name in study.edge.regimes:
            yield from _check_known_name(("edge", "regimes"), "regime", name, study.regimes)
        for name in study.edge.detectors or []:
            yield from _check_known_name(("edge", "detectors"), "ultralytics detector", name, exportable_names)


def _iter_references(study: Study) -> Iterator[tuple[KeyPath, DatasetReference]]:
    for index, reference in enumerate(study.test):
        yield ("test", index), reference
    if study.validation:
        yield ("validation",), study.validation
    for index, pair in enumerate(study.supervision):
        for reference in pair:
            yield ("supervision", index), reference
    for name, spec in study.datasets.items():
        for field, reference in spec.get_references():
            yield ("datasets", name, field), reference
    for name, regime in study.regimes.items():
        for field in ("train", "mix"):
            for reference in getattr(regime, field) or []:
                yield ("regimes", name, field), reference
        for index, stage in enumerate(regime.stages or []):
            for reference in stage.train:
                yield ("regimes", name, "stages", index, "mix" if stage.mix else "train"), reference
    for name, experiment in study.experiments.items():
        for field, reference in experiment.get_references():
            yield (name, field), reference


def _check_references(study: Study) -> Iterator[StudyError]:
    for key, reference in _iter_references(study):
        # A study file may write only `name[.split]`. The properties of a reference would also accept a selection.
        name, separator, split_name = reference.partition(".")
        yield from _check_known_name(key, "dataset", name, study.datasets)
        spec = study.datasets.get(name)
        if separator and not split_name:
            yield key, f"'{reference}' names no split. Write {name} or, for example, {name}.train"
        elif split_name and isinstance(spec, Split):
            yield from _check_known_name(key, f"split of '{name}' called", split_name, spec.split_fractions)


def _check_cycles(study: Study) -> Iterator[StudyError]:
    try:
        get_build_order(study.datasets)
    except CycleError as error:
        cycle = error.args[1]
        yield ("datasets", cycle[0]), f"these datasets depend on each other in a cycle: {' -> '.join(cycle)}"


def _check_folds(study: Study) -> Iterator[StudyError]:
    dependent_names = find_fold_dependent_datasets(study)
    splits = {name: spec for name, spec in study.datasets.items() if isinstance(spec, Split) and spec.fold_count}
    for name, spec in splits.items():
        first_name, first_spec = next(iter(splits.items()))
        key = ("datasets", name, "folds" if spec.folds else "repeats")
        if spec.split.dataset in dependent_names:
            yield key, f"'{spec.split}' already differs between folds, and folds cannot be nested"
        elif (spec.folds, spec.repeats) != (first_spec.folds, first_spec.repeats):
            yield key, f"a study has one set of folds or repeats. Give this split the same as '{first_name}'"


def _check_regimes(study: Study) -> Iterator[StudyError]:
    if not study.regimes and not study.experiments:
        yield (), "'regimes' is required, unless the study has an experiment such as `worth`"
    for name, experiment in study.experiments.items():
        references = [reference for _, reference in experiment.get_references()]
        if len(set(references)) < len(references):
            yield (name, "real"), f"'{experiment.synthetic}' is also `synthetic`. Name the real training images"
    for name, regime in study.regimes.items():
        unknown_seeds = [seed for seed in regime.seeds or [] if seed not in study.seeds]
        if unknown_seeds:
            yield ("regimes", name, "seeds"), f"{unknown_seeds[0]} is not among the study's seeds. Add it to `seeds`"
        detectors = [study.detectors[detector] for detector in study.get_regime_detectors(name)]
        if not regime.all_stages and (not detectors or any(detector.trains for detector in detectors)):
            yield ("regimes", name), "the regime has no training data. Give train, mix or stages"
    if study.validation in study.test:
        message = f"'{study.validation}' is a test set, and checkpoints are never selected on test data"
        yield ("validation",), f"{message}. Use another dataset"
    run_count = _count_regime_runs(study)
    if run_count > MAX_RUN_COUNT:
        yield ("regimes",), f"the study has {run_count:,} runs, and the limit is {MAX_RUN_COUNT:,}. Split the study"


def _count_regime_runs(study: Study) -> int:
    fold_count = max((spec.fold_count or 1 for spec in study.datasets.values() if isinstance(spec, Split)), default=1)
    return fold_count * sum(
        len(study.get_regime_detectors(name)) * len(study.get_regime_seeds(name)) for name in study.regimes
    )
