"""Defines the study keys of the operation that splits a dataset."""

from typing import Annotated, Any, ClassVar, Self

from pydantic import Field, model_validator

from synthtrial.study.fields import Count, Fractions, Name, NestedKeyError, Reference, Seed
from synthtrial.study.operation import Operation

TEST_SPLIT = "test"


class Split(Operation):
    """Splits a dataset by independent group. `name.train`, `name.val` and so on refer to the splits."""

    reference_fields: ClassVar = ("split",)
    heavy: ClassVar = True

    split: Reference
    """The dataset to split."""
    fractions: Fractions[Name] = {"train": 0.6, "val": 0.2, "test": 0.2}
    """The fraction of the images in each split. They sum to 1. With `folds`, they divide the images outside each fold's
    test split."""
    folds: Annotated[int, Field(ge=2, le=20)] | None = None
    """The k of k-fold cross-validation. Each independent group is in `test` in one fold, and in `train` in the rest."""
    repeats: Annotated[int, Field(ge=2, le=50)] | None = None
    """The number of independent random splits by `fractions` (Monte Carlo cross-validation)."""
    seed: Seed = 0
    """The random seed of the assignment to splits."""

    @model_validator(mode="before")
    @classmethod
    def _set_default_fold_fractions(cls, value: Any) -> Any:
        if isinstance(value, dict) and value.get("folds"):
            return {"fractions": {"train": 1}} | value
        return value

    @model_validator(mode="after")
    def _validate_folds(self) -> Self:
        if self.folds and self.repeats:
            raise NestedKeyError({("repeats",): "give folds or repeats, not both"})
        if self.folds and TEST_SPLIT in self.fractions:
            message = (
                f"`folds` determines the '{TEST_SPLIT}' split. Remove `fractions`, or divide only the other images, as "
                "in {train: 0.8, val: 0.2}"
            )
            raise NestedKeyError({("fractions",): message})
        return self

    @property
    def fold_count(self) -> int | None:
        """The number of folds or repeats, or None for a single split."""
        return self.folds or self.repeats

    @property
    def split_fractions(self) -> dict[str, float]:
        """The fraction of all images in each split, including a fold's test split."""
        if not self.folds:
            return self.fractions
        fractions = {name: fraction * (1 - 1 / self.folds) for name, fraction in self.fractions.items()}
        return fractions | {TEST_SPLIT: 1 / self.folds}

    @property
    def test_train_fractions(self) -> tuple[float, float]:
        """The fractions of the test and the training split. Under other names, those are the smallest and largest."""
        fractions = self.split_fractions
        return fractions.get(TEST_SPLIT, min(fractions.values())), fractions.get("train", max(fractions.values()))


class Fold(Operation):
    """Selects one fold or repeat of a split. The design adds this operation, and a study file cannot declare it."""

    reference_fields: ClassVar = ("fold",)

    fold: Reference
    """The dataset that holds the assignments of all folds."""
    number: Count
    """The fold's number, counted from 1."""
