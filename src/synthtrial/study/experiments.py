"""Defines the study keys of the experiments, which a study can run beside or instead of its regimes."""

import re
from collections.abc import Mapping
from typing import Annotated, ClassVar, Self

from pydantic import AfterValidator, Field, model_validator

from synthtrial.study.detector import Detector
from synthtrial.study.fields import Count, Model, NestedKeyError, Reference, UniqueList
from synthtrial.study.operation import Operation
from synthtrial.study.references import DatasetReference
from synthtrial.study.repairs import DEFAULT_IMGSZ, DIAGNOSIS, Diagnosis, Factor

MAX_SUBSET_COUNT = 12  # per column, since each subset costs a training run for every seed


class Experiment(Model):
    """Holds the keys that all experiments share."""

    reference_fields: ClassVar = ("synthetic", "real")

    synthetic: Reference
    """The synthetic dataset under test."""
    detectors: UniqueList[str] | None = None
    """The names of the detectors to train. Default: all trainable detectors of the study."""
    steps: Count | None = None
    """The number of optimizer steps of every run. Default: the detector's `steps`, or its `epochs` as steps."""

    def get_references(self) -> list[tuple[str, DatasetReference]]:
        """Returns (field name, reference) for each dataset that the experiment trains on."""
        return [(name, getattr(self, name)) for name in self.reference_fields if getattr(self, name)]

    def get_datasets(self, detectors: Mapping[str, Detector]) -> dict[str, Operation]:
        """Returns the datasets that the experiment adds to a study with these `detectors`, by name."""
        return {}

    def select_detectors(self, detectors: Mapping[str, Detector]) -> dict[str, Detector]:
        """Returns those of the study's `detectors` that the experiment trains."""
        return {name: detectors[name] for name in self.detectors or detectors if detectors[name].trains}


class MixingExperiment(Experiment):
    """Holds the keys of an experiment that mixes real and synthetic images."""

    real_share: Annotated[float, Field(gt=0, lt=1)] = 0.5
    """The sampling weight of the real images in runs that mix them with synthetic images."""


class Worth(MixingExperiment):
    """Estimates the real-image equivalent of a synthetic dataset from a learning curve."""

    real: Reference
    """The real training images."""
    sizes: Annotated[UniqueList[Count], Field(min_length=2, max_length=12)] | None = None
    """The numbers of real images on the learning curve. Default: all of them, a half, a quarter and an eighth."""


def _validate_pattern(pattern: str) -> str:
    try:
        re.compile(pattern)
    except re.error as error:
        raise ValueError(f"'{pattern}' is not a valid regular expression ({error})") from None
    return pattern


BinCount = Annotated[int, Field(ge=2, le=MAX_SUBSET_COUNT)]
BinEdges = Annotated[list[float], Field(min_length=1, max_length=MAX_SUBSET_COUNT - 1)]
BinPatterns = Annotated[
    dict[str, Annotated[str, AfterValidator(_validate_pattern)]], Field(min_length=1, max_length=MAX_SUBSET_COUNT)
]


class Ablate(MixingExperiment):
    """Measures which subsets of a synthetic dataset help, hurt, or can be removed."""

    by: UniqueList[str]
    """The metadata columns that define the subsets. Each value, or each bin of values, is one subset."""
    real: Reference | None = None
    """Real training images to mix in. By default, runs train on synthetic images only."""
    bins: dict[str, BinCount | BinEdges | BinPatterns] = {}
    """The binning of each column: a number of quantile bins, the bin edges, or a regular expression for each named
    subset."""

    @model_validator(mode="after")
    def _validate_bin_columns(self) -> Self:
        for column in self.bins:
            if column not in self.by:
                raise NestedKeyError({("bins", column): f"the column '{column}' is not listed in `by`"})
        return self


class Diagnose(Experiment):
    """Attributes the sim-to-real domain gap to factors, by measuring the gain from repairing each."""

    real: Reference
    """The real training images."""
    factors: UniqueList[Factor] | None = None
    """The factors to test. Default: those in which the synthetic and the real images measurably differ."""

    def get_datasets(self, detectors: Mapping[str, Detector]) -> dict[str, Operation]:
        """Returns the dataset of all repair trials, at the largest `imgsz` of the selected `detectors`."""
        imgsz = max(getattr(detector, "imgsz", DEFAULT_IMGSZ) for detector in self.select_detectors(detectors).values())
        return {DIAGNOSIS: Diagnosis(diagnosis=self.synthetic, toward=self.real, factors=self.factors, imgsz=imgsz)}
