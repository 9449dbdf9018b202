"""Traces the labels of a study's datasets to their origin, to find collapsed labels that would be used."""

from dataclasses import dataclass
from typing import Literal

import polars as pl

from synthtrial.audit import label_health
from synthtrial.datasets.dataset import Dataset
from synthtrial.datasets.findings import Finding
from synthtrial.datasets.store import DatasetStore
from synthtrial.design.model import Design
from synthtrial.design.purposes import find_image_sources
from synthtrial.study.reading import Relabel
from synthtrial.study.selections import Permute, Template

COLLAPSE = "label_collapse"


@dataclass(frozen=True)
class LabelSources:
    """The origins of the labels of the datasets in `design`, which `store` holds."""

    design: Design
    store: DatasetStore

    def get_lineage(self, reference: str) -> list[str]:
        """Returns the datasets that the labels of `reference` passed through, back to those that created them."""
        return find_image_sources(self.design.datasets, [reference], (Template, Relabel))

    def is_origin(self, name: str) -> bool:
        """Returns whether the dataset `name` creates its labels, and does not inherit them."""
        return self.get_lineage(name) == [name]

    def has_origin(self, reference: str, operation_type: type) -> bool:
        """Returns whether the labels of `reference` passed through an operation of `operation_type`."""
        return any(isinstance(self.design.datasets[name], operation_type) for name in self.get_lineage(reference))

    def is_accepted(self, name: str) -> bool:
        """Returns whether the study accepts collapsed labels in the dataset `name`."""
        spec = self.design.datasets[name]
        return isinstance(spec, Template) or COLLAPSE in getattr(spec, "accept", ())

    def find_collapses(self, reference: str) -> list[Finding]:
        """Returns the label collapses in the source splits of `reference`, or else in `reference` itself.

        A source split counts in full, however few of its images `reference` uses.
        """
        lineage = self.get_lineage(reference)
        dataset = self.store[reference]
        source_hashes = dataset.images["parents"].list.first().implode()
        findings = []
        for name in filter(self.is_origin, lineage):
            source = self.store[name]
            used_images = source.images.filter(pl.col("parents").list.first().is_in(source_hashes))
            used_splits = used_images.select("split").unique()
            images = source.images.join(used_splits, on="split", how="semi", nulls_equal=True, maintain_order="left")
            findings += _check_collapse(name, source.with_images(images))
        if findings or len(lineage) <= 1 or any(map(self.is_accepted, lineage)):
            return findings
        # Small datasets may be collapsed only in combination.
        return _check_collapse(reference, dataset)

    def get_status(self, reference: str) -> Literal["template", "permuted", "collapsed", "passed"]:
        """Returns the validity of the labels of `reference`, as the table `audit/roles` has it."""
        if self.has_origin(reference, Template):
            return "template"
        if self.has_origin(reference, Permute):
            return "permuted"
        return "collapsed" if self.find_collapses(reference) else "passed"


def _check_collapse(name: str, dataset: Dataset) -> list[Finding]:
    return [finding for finding in label_health.check_labels(name, dataset) if finding.kind == COLLAPSE]
