"""The operation `merge` combines several datasets into one."""

from synthtrial.datasets.context import Context
from synthtrial.datasets.dataset import Dataset
from synthtrial.datasets.units import assign_units
from synthtrial.study.selections import Merge


def build_dataset(spec: Merge, context: Context) -> Dataset:
    """Returns the union of the datasets `spec.merge`, with units that may span them."""
    merged = context.library.merge_datasets(spec.merge)
    return Dataset(assign_units(merged.images), merged.boxes)
