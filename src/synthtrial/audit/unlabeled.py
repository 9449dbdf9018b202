"""Checks images without an annotation record. Only the user knows whether they are empty or their labels are lost."""

from collections.abc import Iterator, Mapping
from pathlib import Path

import polars as pl

from synthtrial.core.errors import format_list
from synthtrial.datasets.dataset import Dataset
from synthtrial.datasets.findings import Finding
from synthtrial.datasets.io.coverage import NO_OBJECTS_HINT
from synthtrial.study.reading import Read

MAX_UNLABELED_PERCENT = 10  # of a training set, and of each of its sources
TRAINING_CONSEQUENCE = "any objects in them would be learned as background"
EVALUATION_CONSEQUENCE = "correct detections in them would count as false positives"
Sources = Mapping[str, tuple[Read, Dataset]]  # the datasets that were read from files, by name


def get_unlabeled_errors(
    training: Mapping[str, Dataset], evaluation: Mapping[str, Dataset], sources: Sources | None = None
) -> Iterator[Finding]:
    """Yields an error for each set that has too many images without annotation.

    One such image is too many in a set of `evaluation`. A set of `training` may have a tenth, and so may its images
    from each path and split of `sources`: a large, intact dataset must not hide the lost labels of a small one.
    """
    incomplete_sources = dict(_find_incomplete_sources(sources or {}))
    for name, dataset in {**training, **evaluation}.items():
        images = dataset.images
        if name in evaluation:
            if images["unlabelled"].any():
                yield _build_finding(name, images, EVALUATION_CONSEQUENCE)
        elif _is_above_limit(images):
            yield _build_finding(name, images, TRAINING_CONSEQUENCE)
        else:
            for source, hashes in incomplete_sources.items():
                subset = images.filter(pl.col("parents").list.first().is_in(hashes.implode()))
                if _is_above_limit(subset):
                    yield _build_finding(name, subset, TRAINING_CONSEQUENCE, source)


def get_unlabeled_warnings(training: Mapping[str, Dataset]) -> Iterator[Finding]:
    """Yields a warning for each set of `training` in which up to a tenth of the images have no annotation."""
    for name, dataset in training.items():
        paths = dataset.images.filter("unlabelled")["path"]
        if len(paths) and not _is_above_limit(dataset.images):
            message = (
                f"{len(paths)} of its {len(dataset)} images have no annotation ({format_list(paths, 3)}), and are used "
                f"as background images in training. If their labels are lost, restore them. {NO_OBJECTS_HINT}"
            )
            yield Finding("warning", "no_labels", None, None, message, dataset=name)


def _is_above_limit(images: pl.DataFrame) -> bool:
    return 100 * images.filter("unlabelled").height > MAX_UNLABELED_PERCENT * images.height


def _find_incomplete_sources(sources: Sources) -> Iterator[tuple[str, pl.Series]]:
    """Yields the description and the SHA-256s of each path, and each split of one, that is above the limit."""
    for name, (spec, dataset) in sources.items():
        if not dataset.images["unlabelled"].any():
            continue
        subsets = {f"'{name}'": dataset.images}
        if len(spec.read) > 1:
            subsets |= {str(path): _filter_by_path(dataset.images, path) for path in spec.read}
        for description, images in subsets.items():
            for (split,), subset in images.group_by("split", maintain_order=True):
                if _is_above_limit(subset):
                    yield f"the split '{split}' of {description}" if split else description, subset["sha256"]


def _filter_by_path(images: pl.DataFrame, path: Path) -> pl.DataFrame:
    directory = path if path.is_dir() else path.parent
    return images.filter(pl.col("path").str.starts_with(f"{directory}/"))


def _build_finding(name: str, images: pl.DataFrame, consequence: str, source: str | None = None) -> Finding:
    paths = images.filter("unlabelled")["path"]
    origin = f" from {source}" if source else ""
    message = (
        f"{len(paths)} of its {images.height} images{origin} have no annotation ({format_list(paths, 3)}), so "
        f"{consequence}. Restore their labels, or `exclude` them. {NO_OBJECTS_HINT}"
    )
    return Finding("error", "no_labels", None, None, message, dataset=name)
