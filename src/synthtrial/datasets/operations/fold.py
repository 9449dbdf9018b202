"""The internal operation `fold` selects one fold, or one repeat, of a `split`."""

import polars as pl

from synthtrial.datasets.context import Context
from synthtrial.datasets.dataset import Dataset
from synthtrial.datasets.operations.split import FOLD_SPLITS_COLUMN
from synthtrial.study.splitting import Fold


def build_dataset(spec: Fold, context: Context) -> Dataset:
    """Returns the dataset `spec.fold` with the splits of its fold `spec.number`, counted from 1."""
    source = context.library[spec.fold]
    split = pl.col(FOLD_SPLITS_COLUMN).str.split(",").list.get(spec.number - 1)
    return Dataset(source.images.with_columns(split=split).drop(FOLD_SPLITS_COLUMN), source.boxes)
