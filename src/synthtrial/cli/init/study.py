"""Generation of a study file that runs unedited, from a synthetic dataset and a real one."""

from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from tempfile import TemporaryDirectory

from synthtrial.audit.standalone import assign_units, list_dataset_errors, parse_read_spec, read_standalone_dataset
from synthtrial.audit.unlabeled import get_unlabeled_errors, get_unlabeled_warnings
from synthtrial.cli.init.budget import choose_budget
from synthtrial.cli.init.classes import match_classes
from synthtrial.cli.init.splits import SplitChoice, choose_split
from synthtrial.cli.init.study_template import derive_study_name, render_study
from synthtrial.core.cache import Cache
from synthtrial.core.durations import format_duration
from synthtrial.core.errors import UserError
from synthtrial.core.files import atomic_write
from synthtrial.core.results import Results
from synthtrial.datasets.dataset import Dataset
from synthtrial.datasets.store import DatasetStore
from synthtrial.design.model import Design
from synthtrial.run_store.keys import HashCache, make_plan
from synthtrial.statistics.bootstrap import MIN_UNIT_COUNT
from synthtrial.statistics.power_analysis import TARGET_POWER, estimate_minimum_detectable_effect
from synthtrial.study.reading import Read
from synthtrial.workflow import count_usable_cores
from synthtrial.workflow.study_loading import open_study

DATASET_ROLES = ("synthetic", "real")
MAX_ERROR_COUNT = 5


def initialize_study(
    study_path: Path, paths: Mapping[str, Sequence[Path]], settings: Sequence[str], force_gpu: bool
) -> Iterator[str]:
    """Reads both datasets and writes a study file for them.

    Args:
        study_path: The file to write, which must not exist.
        paths: The paths of each dataset, under the keys `synthetic` and `real`.
        settings: Keys of `read`, each in the form `real.key=value` or `synthetic.key=value`.
        force_gpu: Whether to size the study for a GPU even if this machine has none.

    Yields:
        Lines that tell the user what was chosen.
    """
    specs = _parse_read_specs(paths, settings)
    results = Results(Path("results", derive_study_name(study_path)))
    results.require_no_conflicts()
    if results.stamps.exists():
        raise UserError(
            f"{results.directory} holds another study's results. Give the file another name: "
            "synthtrial init NAME.yaml ..."
        )
    thread_count = count_usable_cores()
    with TemporaryDirectory(prefix="synthtrial-") as temporary_directory:
        results.initialize_directory()  # The study reuses the cache that is filled here.
        dataset_store = DatasetStore(Path(temporary_directory), cache=Cache(results.cache))
        synthetic = _read_valid_dataset("synthetic", specs["synthetic"], dataset_store, thread_count)
        real = _read_valid_dataset("real", specs["real"], dataset_store, thread_count)
        classes = match_classes(synthetic, real, specs["synthetic"].class_map)
        real = assign_units(real, specs["real"], thread_count, dataset_store.cache)
        for role, dataset in (("synthetic", synthetic), ("real", real)):
            yield f"{role}: {len(dataset):,} images, {dataset.objects.height:,} boxes"
        for finding in get_unlabeled_warnings({"synthetic": synthetic}):
            yield f"warning: {finding}"
        yield from classes.messages
        budget = choose_budget(real, force_gpu)
        split = choose_split(real, budget.on_gpu, thread_count, dataset_store.cache)
    yield split.message
    yield budget.message

    specs["synthetic"] = specs["synthetic"].model_copy(update={"class_map": classes.class_map})
    with atomic_write(study_path) as temporary_path:
        temporary_path.write_text(render_study(study_path, specs, classes.names, split, budget), encoding="utf-8")
        design = open_study(temporary_path).design
        if study_path.exists():
            raise UserError(f"{study_path} exists already, and is not overwritten.")
    run_count = len(make_plan(design, results, HashCache({})).stages)
    seconds = budget.estimate_seconds(run_count, len(design.seeds), len(synthetic), len(real), split.fold_count)
    if seconds:
        yield f"Wrote {study_path}: {run_count} training runs, about {format_duration(seconds)} on this machine."
    else:
        yield f"Wrote {study_path}: {run_count} training runs. Their time cannot be estimated without a GPU here."
    yield _describe_power(design, split)


def _parse_read_specs(paths: Mapping[str, Sequence[Path]], settings: Sequence[str]) -> dict[str, Read]:
    prefixes = tuple(f"{role}." for role in DATASET_ROLES)
    for setting in settings:
        if not setting.startswith(prefixes):
            raise UserError(f"--set {setting}: name the dataset that the key is for, as in --set real.{setting}")
    return {role: parse_read_spec({"read": paths[role]}, settings, f"{role}.") for role in DATASET_ROLES}


def _read_valid_dataset(role: str, spec: Read, dataset_store: DatasetStore, thread_count: int) -> Dataset:
    try:
        dataset = read_standalone_dataset(role, spec, dataset_store, thread_count)
    except UserError as error:
        errors = [str(error)]
    else:
        errors = list_dataset_errors(role, dataset, is_tested_on=role == "real")
        if not errors:
            errors = [str(finding) for finding in get_unlabeled_errors({role: dataset}, {}, {role: (spec, dataset)})]
        if not errors:
            return dataset
    lines = [f"The dataset of --{role} has errors:", *errors[:MAX_ERROR_COUNT]]
    if len(errors) > MAX_ERROR_COUNT:
        lines.append(f"... and {len(errors) - MAX_ERROR_COUNT} more")
    lines.append(
        f"To set a key that is named here, add for example --set {role}.accept=no_labels or "
        f"--set {role}.exclude=list.txt"
    )
    raise UserError("\n".join(lines))


def _describe_power(design: Design, split: SplitChoice) -> str:
    if split.test_unit_count < MIN_UNIT_COUNT:
        return (
            f"A verdict needs {MIN_UNIT_COUNT} independent groups of test images, and there are "
            f"{split.test_unit_count}. The study will report mAP50 without a verdict."
        )
    effect = estimate_minimum_detectable_effect(
        split.test_unit_count, len(design.seeds), split.fold_count, len(design.contrasts)
    )
    return f"This test set can detect a gain of roughly {effect:.2f} mAP50 or more, with {TARGET_POWER:.0%} power."
