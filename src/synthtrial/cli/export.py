"""The `export` command, which writes a built dataset in a standard annotation format."""

import argparse
from pathlib import Path
from tempfile import TemporaryDirectory

from synthtrial.core.errors import UserError, join_with_and, suggest_choice
from synthtrial.core.results import Results
from synthtrial.datasets.dataset import Dataset
from synthtrial.datasets.export import export_dataset, require_empty_directory
from synthtrial.datasets.store import DatasetStore
from synthtrial.study.references import DatasetReference
from synthtrial.study.repairs import DIAGNOSIS, RECIPE_FILE_NAME, REPAIRED
from synthtrial.workflow import count_usable_cores
from synthtrial.workflow.provenance import describe_study_change


def run_command(options: argparse.Namespace) -> int:
    """Exports `options.dataset` from the results in `options.directory`, and returns the exit status."""
    results = Results(options.directory)
    reference = DatasetReference(options.dataset)
    dataset_store = DatasetStore(results.datasets)
    built_names = [DatasetReference(name) for name in dataset_store.list_names()]
    if not built_names:
        raise UserError(
            f"{results.directory} holds no built dataset. Name a results directory, after running its study."
        )
    diagnosis_names = sorted(path.parent.name for path in results.datasets.glob(f"{DIAGNOSIS}*/{RECIPE_FILE_NAME}"))
    if reference == REPAIRED and diagnosis_names and all(name.declared != REPAIRED for name in built_names):
        classes = dataset_store.get_classes(DatasetReference(diagnosis_names[0]))
        _export_repaired_dataset(results, options.fold, classes, options.format, options.out)
    else:
        reference = _resolve_reference(reference, options.fold, built_names, results)
        _write_dataset(dataset_store[reference], dataset_store.get_classes(reference), options.format, options.out)
    change = describe_study_change(results)
    if change:
        print(f"OUT OF DATE. {change} This is the dataset as it was last built.")
    return 0


def _resolve_reference(
    reference: DatasetReference, fold: int | None, built_names: list[DatasetReference], results: Results
) -> DatasetReference:
    """Returns `reference`, in `fold` if its dataset differs between folds. It must be one of `built_names`."""
    name = reference.dataset
    declared_names = list(dict.fromkeys(built_name.declared for built_name in built_names))
    if name not in declared_names:
        hint = "Add `diagnose` to the study, and run it." if name == REPAIRED else suggest_choice(name, declared_names)
        raise UserError(f"{results.directory} has no dataset '{name}'. {hint}")
    folds = [built_name.fold for built_name in built_names if built_name.declared == name and built_name.fold]
    if not folds:
        return reference
    if fold is None or fold not in folds:
        raise UserError(f"'{name}' differs between folds. Select one with --fold 1 to {max(folds)}.")
    return reference.with_fold(fold)


def _export_repaired_dataset(
    results: Results, fold: int | None, classes: list[str], format_name: str, output_directory: Path
) -> None:
    from synthtrial.experiments.repaired import build_repaired_dataset  # Imported late: other exports need no OpenCV.

    require_empty_directory(output_directory)
    parent_directory = output_directory.absolute().parent
    parent_directory.mkdir(parents=True, exist_ok=True)
    # The system's temporary directory may be too small for a dataset.
    with TemporaryDirectory(prefix=".synthtrial-", dir=parent_directory) as temporary_directory:
        dataset, repairs = build_repaired_dataset(results, fold, Path(temporary_directory), count_usable_cores())
        _write_dataset(dataset, classes, format_name, output_directory)
    print(
        f"Repaired: {join_with_and(repairs)}. These repairs were selected on the test images, so a score on them is "
        "optimistically biased. Confirm it on other real images."
    )


def _write_dataset(dataset: Dataset, classes: list[str], format_name: str, output_directory: Path) -> None:
    export_dataset(dataset, classes, format_name, output_directory)
    image_text = f"{len(dataset)} images"
    split_sizes = [f"{name}: {len(dataset.get_split(name))}" for name in dataset.splits]
    if split_sizes:
        image_text += f" ({', '.join(split_sizes)})"
    print(f"Wrote {image_text} and {dataset.objects.height} boxes to {output_directory}")
    ignored_count = dataset.boxes.height - dataset.objects.height
    if format_name == "yolo" and ignored_count:
        print(f"YOLO cannot represent the {ignored_count} ignored regions, and omits them. `--format coco` keeps them.")
