"""Resolves dataset references for cross-validation, where each fold-dependent dataset is built once for every fold."""

from dataclasses import dataclass
from functools import partial
from typing import Self

from synthtrial.study.model import Study
from synthtrial.study.operation import Operation
from synthtrial.study.references import DatasetReference
from synthtrial.study.regimes import Stage
from synthtrial.study.splitting import Fold, Split
from synthtrial.study.validation import find_fold_dependent_datasets


@dataclass(frozen=True)
class Folds:
    """Describes a study's folds or repeats, numbered from 1. A study without them has the single fold None."""

    numbers: tuple[int | None, ...] = (None,)
    datasets: frozenset[str] = frozenset()  # the names of the datasets that differ between folds
    are_repeats: bool = False
    test_fraction: float = 0.0  # of the images, in one fold
    train_fraction: float = 1.0

    @classmethod
    def from_study(cls, study: Study) -> Self:
        """Returns the folds of `study`."""
        for spec in study.datasets.values():
            if isinstance(spec, Split) and spec.fold_count:
                numbers = tuple(range(1, spec.fold_count + 1))
                datasets = frozenset(find_fold_dependent_datasets(study))
                return cls(numbers, datasets, bool(spec.repeats), *spec.test_train_fractions)
        return cls()

    @property
    def count(self) -> int | None:
        """The number of folds, or None for a study without folds."""
        return self.numbers[-1]

    def resolve_reference(self, reference: str, fold: int | None) -> DatasetReference:
        """Returns `reference` in `fold`. It is unchanged if its dataset is the same in all folds."""
        reference = DatasetReference(reference)
        return reference.with_fold(fold) if fold and reference.dataset in self.datasets else reference

    def resolve_all(self, reference: str) -> list[DatasetReference]:
        """Returns the distinct references that `reference` resolves to over all folds."""
        return list(dict.fromkeys(self.resolve_reference(reference, fold) for fold in self.numbers))

    def resolve_stage(self, stage: Stage, fold: int | None) -> Stage:
        """Returns a copy of `stage` that trains on the datasets of `fold`."""
        train = [self.resolve_reference(reference, fold) for reference in stage.train]
        mix = stage.mix and {self.resolve_reference(reference, fold): weight for reference, weight in stage.mix.items()}
        return stage.model_copy(update={"train": train, "mix": mix})

    def expand_operation(self, name: str, spec: Operation) -> dict[str, Operation]:
        """Returns the datasets to build for the declared dataset `name` with the operation `spec`, by name.

        A split assigns all its folds at once, and each fold's dataset is then selected from it.
        """
        if name not in self.datasets:
            return {name: spec}
        reference = DatasetReference(name)
        numbers = [fold for fold in self.numbers if fold]
        if isinstance(spec, Split) and spec.fold_count:
            return {name: spec} | {reference.with_fold(fold): Fold(fold=reference, number=fold) for fold in numbers}
        return {
            reference.with_fold(fold): spec.map_references(partial(self.resolve_reference, fold=fold))
            for fold in numbers
        }
