"""Merges near-duplicate images of one dataset into units, by comparing their pixels."""

import re
from dataclasses import replace
from pathlib import Path

import polars as pl

from synthtrial.core.cache import NO_CACHE, Cache
from synthtrial.datasets.dataset import Dataset
from synthtrial.datasets.io.naming import get_directory_key, parse_roboflow_source
from synthtrial.datasets.io.split_names import parse_exact_split
from synthtrial.datasets.lineage import Lineage
from synthtrial.datasets.units import assign_units
from synthtrial.design.purposes import SearchDepth
from synthtrial.duplicates.links import find_duplicate_links
from synthtrial.duplicates.search import DuplicateSearch


def group_near_duplicates(dataset: Dataset, depth: SearchDepth, threads: int, cache: Cache = NO_CACHE) -> Dataset:
    """Returns `dataset` with near-duplicates in one unit. `depth` sets how thoroughly they are searched for.

    Only original images are compared, since a derived image shares the unit of its parents.
    """
    originals = dataset.with_images(dataset.images.filter(pl.col("parents").list.contains(pl.col("sha256"))))
    lineage = Lineage([originals])
    unit_by_hash = dict(originals.images.select("sha256", "unit").iter_rows())
    paths = originals.images.group_by("sha256").agg(pl.col("path").min())
    positions = {sha256: _parse_sequence_position(path) for sha256, path in paths.iter_rows()}
    candidates = lineage.get_candidates(lineage.group_by_source(originals))
    candidates.sort(key=lambda candidate: positions[candidate.sha256])
    sequence_by_hash = {candidate.sha256: positions[candidate.sha256][0] for candidate in candidates}
    with DuplicateSearch.from_cache(threads, cache) as search:
        links = find_duplicate_links(candidates, sequence_by_hash, depth, unit_by_hash, search)
        return replace(dataset, images=assign_units(dataset.images, links))


def _parse_sequence_position(path: str) -> tuple[str, int]:
    """Returns the name of the numbered sequence that `path` belongs to, regardless of its split, and its number."""
    file = Path(path)
    directories = [name for name in get_directory_key(file.parent) if not parse_exact_split(name)]
    name = "/".join([*directories, parse_roboflow_source(file.stem) or file.stem])
    match = re.fullmatch(r"(.*?)(\d{1,18})(\D*)", name, re.DOTALL)
    return (f"{match[1]}#{match[3]}", int(match[2])) if match else (name, 0)
