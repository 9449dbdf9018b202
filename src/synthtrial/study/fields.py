"""Defines the base model and the field types that the sections of the study file share."""

import os
import re
from collections import Counter
from pathlib import Path
from typing import Annotated, Any, TypeVar

from pydantic import (
    AfterValidator,
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    GetJsonSchemaHandler,
    ValidationInfo,
    model_validator,
)
from pydantic_core import CoreSchema

from synthtrial.core.errors import suggest_choice
from synthtrial.study.references import DatasetReference

T = TypeVar("T")
NAME_PATTERN = r"[A-Za-z0-9][A-Za-z0-9_+-]{0,63}"
FRACTION_SUM_TOLERANCE = 0.0011  # accepts thirds that are written as 0.333


class Model(BaseModel):
    """A section of the study file is immutable and rejects unknown keys. Attribute docstrings describe its keys."""

    model_config = ConfigDict(
        extra="forbid",
        frozen=True,
        allow_inf_nan=False,
        coerce_numbers_to_str=True,
        use_attribute_docstrings=True,
        defer_build=True,  # Most jobs use few of the models.
    )

    @model_validator(mode="before")
    @classmethod
    def _reject_unknown_keys(cls, value: Any) -> Any:
        if not isinstance(value, dict):
            return value
        unknown_keys = [str(key) for key in value if key not in cls.model_fields]
        if unknown_keys:
            raise NestedKeyError(
                {(key,): f"unknown key. {suggest_choice(key, cls.model_fields)}" for key in unknown_keys}
            )
        return value


class NestedKeyError(ValueError):
    """Reports errors in keys below the model that raises it. `messages` maps each relative key path to its message."""

    def __init__(self, messages: dict[tuple[str | int, ...], str]) -> None:
        super().__init__("; ".join(messages.values()))
        self.messages = messages


class _ListOrItemSchema:
    """Extends the JSON Schema of a list so that it also accepts a single item."""

    def __get_pydantic_json_schema__(self, schema: CoreSchema, handler: GetJsonSchemaHandler) -> dict[str, Any]:
        list_schema = handler(schema)
        return {"anyOf": [list_schema, list_schema["items"]]}


def _check_name(name: str) -> str:
    if not re.fullmatch(NAME_PATTERN, name):
        raise ValueError(
            f"'{name}' becomes a directory name, so use up to 64 of A-Z, a-z, 0-9, '_', '+' and '-', "
            "beginning with a letter or a digit"
        )
    return name


def resolve_study_path(path: Path, info: ValidationInfo) -> Path:
    """Returns `path` resolved against the study's directory, which the context of `info` holds."""
    directory = (info.context or {}).get("directory", Path.cwd())
    # Symlinks are not resolved: a linked `images` directory has its labels beside the link, not beside its target.
    return Path(os.path.normpath(directory / path.expanduser()))


def make_case_insensitive(*spellings: str) -> BeforeValidator:
    """Returns a validator that accepts each of `spellings` in any letter case."""
    canonical_spellings = {word.casefold(): word for word in spellings}

    def normalize_case(value: Any) -> Any:
        return canonical_spellings.get(value.casefold(), value) if isinstance(value, str) else value

    return BeforeValidator(normalize_case)


def _ensure_list(value: Any) -> Any:
    return value if isinstance(value, list | tuple) else [value]


def _validate_distinct(values: list[T]) -> list[T]:
    for value, count in Counter(values).items():
        if count > 1:
            raise ValueError(f"{value} is listed twice")
    return values


def _validate_box(box: tuple[float, float, float, float]) -> tuple[float, float, float, float]:
    cx, cy, width, height = box
    max_extent = max(abs(cx - 0.5) + width / 2, abs(cy - 0.5) + height / 2)
    if min(width, height) <= 0 or max_extent > 0.5 + 1e-9:
        raise ValueError(f"give cx, cy, w, h as fractions of the image, for a box that lies inside it, not {list(box)}")
    return box


def _reject_boolean(value: Any) -> Any:
    if isinstance(value, bool):
        raise ValueError("give a number, not true or false")
    return value


def _validate_fraction_sum(fractions: dict[T, float]) -> dict[T, float]:
    total = sum(fractions.values())
    if abs(total - 1) > FRACTION_SUM_TOLERANCE:
        raise ValueError(f"the fractions sum to {total:g}. Make them sum to 1")
    return fractions


Name = Annotated[str, AfterValidator(_check_name)]
Reference = DatasetReference  # In a study file, it is a dataset's name or `name.split`.
UserPath = Annotated[Path, AfterValidator(resolve_study_path)]
Box = Annotated[tuple[float, float, float, float], AfterValidator(_validate_box)]
Count = Annotated[int, Field(gt=0), BeforeValidator(_reject_boolean)]
Seed = Annotated[int, Field(ge=0, lt=2**32), BeforeValidator(_reject_boolean)]
Fraction = Annotated[float, Field(ge=0, le=1)]
Positive = Annotated[float, Field(gt=0)]
NonNegative = Annotated[float, Field(ge=0)]
Fractions = Annotated[dict[T, Positive], AfterValidator(_validate_fraction_sum)]
# A non-empty list without duplicates. A single item may be written without brackets.
UniqueList = Annotated[
    list[T],
    Field(min_length=1),
    AfterValidator(_validate_distinct),
    BeforeValidator(_ensure_list),
    _ListOrItemSchema(),
]
