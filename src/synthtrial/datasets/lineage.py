"""Traces each image to the originals whose pixels it contains. The leakage check compares those originals."""

from collections import defaultdict
from collections.abc import Iterable, Iterator
from typing import NamedTuple

import polars as pl

from synthtrial.core.boxes import CXCYWH
from synthtrial.datasets.dataset import Dataset
from synthtrial.duplicates.features import Candidate


class Source(NamedTuple):
    """An image file or, if `path` is None, a parent that is in no dataset of the study."""

    sha256: str
    path: str | None
    group: str | None
    image_id: str | None


ImagesBySource = dict[Source, list[Source]]


def _iter_images(dataset: Dataset) -> Iterator[tuple[Source, list[str]]]:
    ordered = dataset.images.sort("sha256", "path", "image_id")
    for *fields, parents in ordered.select(*Source._fields, "parents").iter_rows():
        yield Source(*fields), parents


class Lineage:
    """The original images of `datasets`, by SHA-256. An image has the labels of the first dataset that contains it."""

    def __init__(self, datasets: Iterable[Dataset]) -> None:
        self.originals: dict[str, dict[Source, None]] = defaultdict(dict)
        self._candidates: dict[str, Candidate] = {}
        for dataset in datasets:
            self._add_candidates(dataset)
            for image, parents in _iter_images(dataset):
                if image.sha256 in parents:
                    self.originals[image.sha256][image] = None

    def _add_candidates(self, dataset: Dataset) -> None:
        unseen = dataset.with_images(dataset.images.filter(~pl.col("sha256").is_in(list(self._candidates))))
        objects = unseen.objects.join(unseen.images.select("image_id", "sha256"), on="image_id")
        boxes_by_hash = defaultdict(set)
        for sha256, *box in objects.select("sha256", *CXCYWH).iter_rows():
            boxes_by_hash[sha256].add(tuple(box))
        files = unseen.images.sort("path").select("sha256", pl.coalesce("converted_path", "path"), "converted_sha256")
        for sha256, path, converted_sha256 in files.iter_rows():
            candidate = Candidate(sha256, path, tuple(sorted(boxes_by_hash[sha256])), converted_sha256)
            self._candidates.setdefault(sha256, candidate)

    def get_candidates(self, sources: Iterable[Source]) -> list[Candidate]:
        """Returns one candidate for the near-duplicate search for each distinct file among `sources`."""
        return [self._candidates[sha256] for sha256 in sorted({source.sha256 for source in sources if source.path})]

    def group_by_source(self, dataset: Dataset) -> ImagesBySource:
        """Returns each source of `dataset`, with the images of `dataset` that contain its pixels."""
        images_by_source: ImagesBySource = defaultdict(list)
        for image, parents in _iter_images(dataset):
            for source in self._find_sources(image, parents):
                images_by_source[source].append(image)
        return dict(images_by_source)

    def _find_sources(self, image: Source, parents: list[str]) -> list[Source]:
        sources: list[Source] = []
        for parent in dict.fromkeys(parents):
            if parent != image.sha256:
                sources.extend(self.originals.get(parent) or [Source(parent, None, None, None)])
        # Known originals replace a derived image: they are fewer, and no edit hides their content from the search.
        is_traced = sources and image.sha256 not in parents and all(source.path for source in sources)
        if is_traced and image.group in (None, *(source.group for source in sources)):
            return sources
        return [image, *sources]
