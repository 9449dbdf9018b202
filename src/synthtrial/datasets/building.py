"""Builds one dataset of a study, and saves it in the dataset store."""

from synthtrial.core.errors import UserError
from synthtrial.core.progress import log
from synthtrial.datasets.context import Context
from synthtrial.datasets.dataset import Dataset
from synthtrial.datasets.operations import load_builder
from synthtrial.study.operation import Operation


def build_and_save_dataset(spec: Operation, context: Context) -> Dataset:
    """Runs the operation `spec`, saves its tables in `context.directory`, and returns the dataset.

    Raises a UserError if the dataset is empty or has a finding of severity `error`.
    """
    build_dataset = load_builder(spec.get_key())
    try:
        dataset = build_dataset(spec, context)
    except UserError as error:
        raise UserError(f"Dataset '{context.name}': {error}") from None
    errors = [str(finding) for finding in dataset.findings if finding.severity == "error"]
    if errors:
        raise UserError("\n".join([f"Dataset '{context.name}' has {len(errors)} error(s):", *errors]))
    if not len(dataset):
        raise UserError(f"Dataset '{context.name}' has no images. Check its settings, and any `exclude`.")
    if spec.finds_units:
        # Imported here because the other operations need no OpenCV.
        from synthtrial.datasets.near_duplicates import group_near_duplicates

        dataset = group_near_duplicates(dataset, context.purpose.depth, context.threads, context.library.cache)
    dataset.save(context.directory)
    context.library.save_classes(context.name, context.classes or ())
    unit_count = dataset.images["unit"].n_unique()
    log.info("%d images in %d independent groups, %d boxes", len(dataset), unit_count, dataset.objects.height)
    return dataset
