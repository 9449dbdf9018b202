"""Defines the base class of the dataset operations in a study file."""

from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, ClassVar, Self

from synthtrial.study.fields import Model
from synthtrial.study.references import DatasetReference


class Operation(Model):
    """An operation defines one dataset. Its first field is its key in the study file."""

    reference_fields: ClassVar[tuple[str, ...]] = ()  # the fields that refer to other datasets
    heavy: ClassVar[bool] = False  # whether it opens images, and so is submitted as a job on a cluster
    finds_units: ClassVar[bool] = False  # whether it combines images or labels not yet searched for near-duplicates

    @classmethod
    def get_key(cls) -> str:
        """Returns the key that selects this operation in a study file."""
        return next(iter(cls.model_fields))

    @property
    def needs_mediapipe(self) -> bool:
        """Whether the workflow must provide MediaPipe or its model."""
        return False

    def get_references(self) -> list[tuple[str, DatasetReference]]:
        """Returns (field name, reference) for each dataset that this one is built from."""
        return [(name, DatasetReference(value)) for name in self.reference_fields for value in self._iter_values(name)]

    def map_references(self, transform: Callable[[DatasetReference], DatasetReference]) -> Self:
        """Returns a copy of the operation in which `transform` is applied to every dataset reference."""
        updates: dict[str, Any] = {}
        for name in self.reference_fields:
            value = getattr(self, name)
            if value:
                updates[name] = list(map(transform, value)) if isinstance(value, list) else transform(value)
        return self.model_copy(update=updates)

    def get_paths(self) -> list[tuple[str, Path]]:
        """Returns (field name, path) for each of the user's files and directories that the operation names."""
        field_names = type(self).model_fields
        return [(name, value) for name in field_names for value in self._iter_values(name) if isinstance(value, Path)]

    def _iter_values(self, field_name: str) -> Iterator[Any]:
        value = getattr(self, field_name)
        if isinstance(value, list):
            yield from value
        elif value is not None:
            yield value
