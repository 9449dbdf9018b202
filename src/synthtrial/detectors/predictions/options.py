"""The settings that control how a predictions file is read."""

from collections.abc import Mapping
from typing import Literal, Protocol

ImageIds = Literal["ids", "names"]


class ReadOptions(Protocol):
    """The settings of a `predictions` detector that `read_predictions` uses."""

    @property
    def categories(self) -> Mapping[int, str | None] | None: ...

    @property
    def image_ids(self) -> ImageIds | None: ...

    @property
    def complete(self) -> bool: ...
