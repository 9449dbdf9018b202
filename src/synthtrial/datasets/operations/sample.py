"""The operation `sample` draws a random or a stratified sample of a dataset, and can freeze it."""

from collections import Counter
from decimal import ROUND_HALF_UP, Decimal

import polars as pl

from synthtrial.core.columns import get_column, select_columns
from synthtrial.core.errors import UserError, format_list, suggest_choice
from synthtrial.core.files import compute_digest
from synthtrial.core.results import Results
from synthtrial.datasets.context import Context
from synthtrial.datasets.dataset import Dataset
from synthtrial.datasets.freezing import export_for_annotation, freeze_sample
from synthtrial.study.selections import Sample


def build_dataset(spec: Sample, context: Context) -> Dataset:
    """Returns a sample of `spec.sample`. A frozen sample is also compared with its manifest, and exported."""
    source = context.library[spec.sample]
    if spec.per_stratum and spec.strata:
        selected = _sample_by_stratum(source, spec.strata, spec.per_stratum)
    else:
        selected = _sample_by_seed(source, _compute_sample_size(spec, context), spec.seed)
    sample = source.with_images(source.images.join(selected, on="image_id", how="semi", maintain_order="left"))
    if spec.frozen:
        # Users annotate in this directory, so it is outside `context.directory`, which each build empties.
        results = Results(context.library.directory.parent)
        directory = results.directory / "frozen" / context.name
        freeze_sample(sample, spec.manifest or directory / "manifest.csv", spec.strata or [])
        export_for_annotation(sample, directory, context.classes or (), results.files)
    return sample


def _compute_sample_size(spec: Sample, context: Context) -> int:
    if spec.n:
        return spec.n
    # Decimal, because 0.35 * 10 is a little under 3.5 in floating point.
    exact = Decimal(str(spec.ratio or spec.fraction)) * len(context.library[spec.of or spec.sample])
    return int(exact.to_integral_value(ROUND_HALF_UP))


def _sample_by_seed(source: Dataset, count: int, seed: int) -> pl.DataFrame:
    """Returns the first `count` images in an order that depends only on content and `seed`, so that samples nest."""
    if not 0 < count <= len(source):
        raise UserError(f"the sample size is {count} images, and there are {len(source)}. Request 1 to {len(source)}.")
    rank = pl.Series([compute_digest(seed, sha256) for sha256 in source.images["sha256"]])
    return source.images.sort(rank, "image_id").head(count)


def _sample_by_stratum(source: Dataset, strata: list[str], count: int) -> pl.DataFrame:
    """Returns the first `count` distinct images, in order of SHA-256, for each combination of the `strata` columns."""
    columns = [*source.metadata_columns, "split", "group"]
    for name in strata:
        if name not in columns:
            hint = suggest_choice(name, columns)
            raise UserError(f"strata: there is no column '{name}' (`metadata` adds columns). {hint}")
        paths = source.images.filter(get_column(source.images, name).is_null())["path"].to_list()
        if paths:
            raise UserError(f"strata: '{name}' is empty for {format_list(paths, 3)}. Fill it in, or `exclude` them.")
    distinct = source.images.sort("sha256", "image_id").unique("sha256", keep="first", maintain_order=True)
    keys = pl.DataFrame({f"key_{index}": get_column(distinct, name) for index, name in enumerate(strata)})
    selected = distinct.filter(keys.select(pl.int_range(pl.len()).over(keys.columns) < count).to_series())
    sizes = Counter(select_columns(selected, strata).rows())
    undersized = [f"{' / '.join(map(str, stratum))} has {size}" for stratum, size in sizes.items() if size < count]
    if undersized:
        raise UserError(
            f"`per_stratum` requires {count} distinct images in each stratum, but {format_list(sorted(undersized))}."
        )
    return selected
