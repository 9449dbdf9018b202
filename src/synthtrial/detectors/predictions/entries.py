"""Reads a COCO results file into a table, without resolving its image and category ids."""

import json
import re
from collections.abc import Sequence
from itertools import chain
from pathlib import Path
from typing import Annotated, Any, NamedTuple, NotRequired

import numpy as np
import polars as pl
from pydantic import Field, FiniteFloat, TypeAdapter, ValidationError
from typing_extensions import TypedDict

from synthtrial.core.errors import UserError

MAX_FILE_BYTES = 2_000_000_000
BBOX_COLUMNS = ["x", "y", "box_width", "box_height"]
ENTRY_SCHEMA = pl.Schema(
    {"written_id": pl.String, "is_number": pl.Boolean, "file_name": pl.String, "category": pl.String}
    | dict.fromkeys(["score", *BBOX_COLUMNS], pl.Float64)
)
FORMAT_HINT = (
    "It must be a list of {image_id, category_id, bbox, score}, or an object with the processed `images` and that "
    "list as `annotations`."
)
Extent = Annotated[FiniteFloat, Field(ge=0)]


class CocoResult(TypedDict):
    """One detection in the COCO results format."""

    image_id: int | str
    category_id: int
    bbox: tuple[FiniteFloat, FiniteFloat, Extent, Extent]
    score: Annotated[float, Field(ge=0, le=1)]
    file_name: NotRequired[str | None]  # Ultralytics adds it


class CocoImage(TypedDict):
    """An entry of `images` in a COCO document."""

    id: int | str
    file_name: NotRequired[str | None]


class CocoCategory(TypedDict):
    """An entry of `categories` in a COCO document."""

    id: int
    name: NotRequired[str | None]


class CocoDocument(TypedDict):
    """A COCO annotation file whose annotations are detections."""

    images: Annotated[list[CocoImage], Field(fail_fast=True)]
    annotations: Annotated[list[CocoResult], Field(fail_fast=True)]
    categories: NotRequired[list[CocoCategory]]


RESULTS_ADAPTER = TypeAdapter(Annotated[list[CocoResult], Field(fail_fast=True)])
DOCUMENT_ADAPTER = TypeAdapter(CocoDocument)


class PredictionFile(NamedTuple):
    """The content of a results file or of a directory of text files."""

    entries: pl.DataFrame  # with `ENTRY_SCHEMA`; a row with a null `category` only marks a processed image
    lists_all_images: bool
    category_names: dict[int, str | None]


def read_entries(path: Path) -> PredictionFile:
    """Reads `path`: a COCO results list, or an object with the processed `images` and that list as `annotations`."""
    content = _parse_json(path)
    if isinstance(content, list):
        return PredictionFile(_build_entries(content), False, {})
    file_names = {image["id"]: image.get("file_name") for image in content["images"]}
    results = content["annotations"]
    for result in results:
        result["file_name"] = file_names.get(result["image_id"]) or result.get("file_name")
    entries = pl.concat([_build_entries(results), build_image_markers(list(file_names.items()))])
    names = {category["id"]: category.get("name") for category in content.get("categories", [])}
    return PredictionFile(entries, True, names)


def build_image_markers(images: Sequence[tuple[int | str, str | None]]) -> pl.DataFrame:
    """Returns a row of `ENTRY_SCHEMA` without a detection for each (id, file name) of `images`."""
    rows = [
        {"written_id": str(image_id), "is_number": isinstance(image_id, int), "file_name": file_name}
        for image_id, file_name in images
    ]
    return pl.DataFrame(rows, ENTRY_SCHEMA)


def _build_entries(results: list[Any]) -> pl.DataFrame:
    image_ids = [result["image_id"] for result in results]
    boxes = [result["bbox"] for result in results]
    columns = [
        [str(image_id) for image_id in image_ids],
        [isinstance(image_id, int) for image_id in image_ids],
        [result.get("file_name") for result in results],
        [str(result["category_id"]) for result in results],
        [result["score"] for result in results],
        *np.fromiter(chain.from_iterable(boxes), float).reshape(-1, 4).T,
    ]
    return pl.DataFrame(dict(zip(ENTRY_SCHEMA, columns, strict=True)), ENTRY_SCHEMA)


def _parse_json(path: Path) -> Any:
    if path.stat().st_size > MAX_FILE_BYTES:
        raise UserError(f"is larger than {MAX_FILE_BYTES:,} bytes, the limit for a predictions file.")
    content = path.read_bytes()
    try:
        text = content.decode(json.detect_encoding(content))
        if re.match(r"\s*\{", text):
            return DOCUMENT_ADAPTER.validate_json(text)
        return RESULTS_ADAPTER.validate_json(text)
    except ValidationError as error:
        first_error = error.errors(include_input=False)[0]
        location = ", ".join(
            f"entry {key + 1}" if isinstance(key, int) else key for key in _trim_location(first_error["loc"])
        )
        reason = first_error["msg"].replace("Invalid JSON", "not valid JSON")
        prefix = f"{location}: " if location else ""
        raise UserError(f"{prefix}{reason}. {FORMAT_HINT}") from None
    except UnicodeDecodeError as error:
        raise UserError(f"not valid JSON: {error}. {FORMAT_HINT}") from None


def _trim_location(location: tuple[int | str, ...]) -> tuple[int | str, ...]:
    """Returns pydantic's error `location` down to the field of an entry."""
    return location[:3] if location and isinstance(location[0], str) else location[:2]
