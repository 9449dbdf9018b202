"""Builds, on request, the synthetic dataset with the repairs that `diagnose` found to help."""

from pathlib import Path

from synthtrial.core.errors import UserError
from synthtrial.core.results import Results
from synthtrial.core.tables import read_table
from synthtrial.datasets.context import Context
from synthtrial.datasets.dataset import Dataset
from synthtrial.datasets.repairs.output import repair_dataset
from synthtrial.datasets.repairs.pipeline import RepairPipeline
from synthtrial.datasets.store import DatasetStore
from synthtrial.experiments.diagnose import find_helpful_factors
from synthtrial.study.references import DatasetReference
from synthtrial.study.repairs import DIAGNOSIS, RECIPE_FILE_NAME, REPAIRED, Chain, Diagnosis


def build_repaired_dataset(
    results: Results, fold: int | None, temporary_directory: Path, threads: int
) -> tuple[Dataset, Chain]:
    """Returns the repaired synthetic dataset of the study in `results`, and the repairs that were applied.

    The repairs are fitted to the real training images of `fold`, or of all folds if it is None. The images are written
    below `temporary_directory`, using `threads` threads.
    """
    factors = _read_helpful_factors(results)
    dataset_store = DatasetStore(results.datasets)
    specs = _read_diagnosis_specs(results, dataset_store, fold)
    synthetic = dataset_store.merge_folds([spec.diagnosis for spec in specs])
    real = dataset_store.merge_folds([spec.toward for spec in specs])
    pipeline = RepairPipeline(synthetic, real, specs[0].imgsz, specs[0].seed, threads)
    chain = pipeline.select_chain(factors, pipeline.find_factors_without_gap(factors))
    context = Context(REPAIRED, None, DatasetStore(temporary_directory), threads)
    return repair_dataset(synthetic, pipeline, [chain], context), chain


def _read_helpful_factors(results: Results) -> list[str]:
    path = results.get_table_path("causes")
    causes = read_table(path) if path.exists() else None
    if causes is None or causes.is_empty():
        raise UserError(f"`diagnose` has no results in {results.directory} yet. Run the study to completion first.")
    factors = find_helpful_factors(causes)
    if not factors:
        raise UserError(
            "No repair was shown to help, so there is no `repaired` dataset. The operation `repair` applies any factor."
        )
    return factors


def _read_diagnosis_specs(results: Results, dataset_store: DatasetStore, fold: int | None) -> list[Diagnosis]:
    # The runs table determines the folds, since directories of an earlier version of the study may still exist.
    study_folds = read_table(results.get_table_path("runs"))["fold"].unique().to_list()
    if fold is not None and fold not in study_folds:
        raise UserError(f"The study has no fold {fold}.")
    selected_folds = [fold] if fold else study_folds
    return [
        Diagnosis.model_validate_json((results.datasets / reference / RECIPE_FILE_NAME).read_bytes())
        for reference in map(DatasetReference, dataset_store.list_names())
        if reference.declared == DIAGNOSIS and reference.fold in selected_folds
    ]
