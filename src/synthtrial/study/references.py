"""How runs name their images: `dataset[@fold][.part][|selection]`. A study file writes only `dataset[.part]`."""

import json
import re
from typing import Any

from pydantic import GetCoreSchemaHandler
from pydantic_core import core_schema

FOLD = re.compile(r"^([^.|@]*)@(\d+)")


class DatasetReference(str):
    """A reference to images of a dataset, such as `photos@2.train`.

    It is a `str`, because its text is a key in plans and tables, and is hashed.
    """

    __slots__ = ()

    @classmethod
    def __get_pydantic_core_schema__(cls, source_type: Any, handler: GetCoreSchemaHandler) -> core_schema.CoreSchema:
        return core_schema.no_info_after_validator_function(cls, core_schema.str_schema())

    @property
    def dataset(self) -> "DatasetReference":
        """The name of the built dataset. It includes the fold, since each fold's dataset is built separately."""
        return DatasetReference(re.split(r"[.|]", self, maxsplit=1)[0])

    @property
    def fold(self) -> int | None:
        """The fold's number, or None for a dataset that is the same in all folds."""
        match = FOLD.match(self)
        return int(match[2]) if match else None

    @property
    def split_name(self) -> str | None:
        """The name of the split, such as `train`, or None for the whole dataset."""
        return self.without_selection.partition(".")[2] or None

    @property
    def selection(self) -> tuple[str, list[Any]] | None:
        """The name and the arguments of the selection, or None if there is none."""
        text = self.partition("|")[2]
        if not text:
            return None
        name, *arguments = json.loads(text)
        return name, arguments

    @property
    def without_selection(self) -> "DatasetReference":
        """The reference to the images that the selection chooses from."""
        return DatasetReference(self.partition("|")[0])

    @property
    def declared(self) -> "DatasetReference":
        """The reference as the study file has it, without a fold or a selection."""
        return DatasetReference(FOLD.sub(r"\1", self.without_selection))

    def with_fold(self, fold: int) -> "DatasetReference":
        """Returns the reference to the same images of the dataset that is built for `fold`."""
        return DatasetReference(f"{self.dataset}@{fold}{self.removeprefix(self.dataset)}")

    def with_selection(self, name: str, *arguments: Any) -> "DatasetReference":
        """Returns the reference to the images that the selection `name` chooses with `arguments`.

        Selections are functions in `datasets.selections`. No dataset is built for them.
        """
        return DatasetReference(f"{self}|{json.dumps([name, *arguments])}")
