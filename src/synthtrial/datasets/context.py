"""The environment in which an operation builds its dataset."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from synthtrial.core.threads import R, T, map_in_threads
from synthtrial.datasets.store import DatasetStore
from synthtrial.design.purposes import Purpose


@dataclass(frozen=True)
class Context:
    """Everything that an operation may use besides its own settings."""

    name: str  # of the dataset that is being built
    classes: tuple[str, ...] | None  # None outside a study, where every class is accepted
    library: DatasetStore  # the datasets that are already built
    threads: int = 1
    purpose: Purpose = field(default_factory=Purpose)

    @property
    def directory(self) -> Path:
        """The directory for this dataset's own files, such as generated images. It is emptied before each build."""
        return self.library.directory / self.name

    def map_parallel(self, function: Callable[[T], R], items: Sequence[T]) -> list[R]:
        """Applies `function` to `items` in `threads` threads, and returns the results in the order of `items`."""
        return map_in_threads(function, items, self.threads, f"dataset '{self.name}'")
