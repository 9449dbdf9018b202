"""Reads the Parquet and Arrow files of a Hugging Face dataset as the rows of an ImageFolder's metadata."""

import io
import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import polars as pl
from PIL import Image

from synthtrial.core.files import compute_short_digest, write_bytes
from synthtrial.datasets.io.auxiliary_images import AUXILIARY_WORD
from synthtrial.datasets.io.file_parsers import UnreadableFileError, normalize_column_name, read_json
from synthtrial.datasets.io.naming import get_suffix, is_image, normalize_name, split_path, split_words

BATCH_SIZE = 64
MAX_FILE_NAME_BYTES = 200


def iter_records(file: Path, extraction_directory: Path | None) -> Iterator[tuple[int, dict[str, Any]]]:
    """Yields the numbered rows of `file` with a `file_name`, and writes their images below `extraction_directory`.

    It yields nothing if the file has no bounding boxes, or if `extraction_directory` is None.
    """
    try:
        is_parquet = get_suffix(file.name) == ".parquet"
        table = pl.scan_parquet(file, glob=False) if is_parquet else pl.read_ipc_stream(file).lazy()
        schema = table.collect_schema()
        if "box" not in str(schema).lower() or extraction_directory is None:
            return
        image_columns = [
            name for name, dtype in schema.items() if isinstance(dtype, pl.Struct) and "bytes" in dtype.to_schema()
        ]
        image_column = min(image_columns, key=_rank_image_column, default=None)
        # The digest distinguishes the shards of several configurations, which have the same names.
        directory = extraction_directory / f"{file.stem}-{compute_short_digest(file.parts[-3:-1])[:4]}"
        used_names: set[str] = set()
        table = table.drop(name for name in image_columns if name != image_column)
        rows = (row for batch in table.collect_batches(chunk_size=BATCH_SIZE) for row in batch.iter_rows(named=True))
        for row_number, row in enumerate(rows, 1):
            if image_column:
                row["file_name"] = _extract_image(row.pop(image_column) or {}, file, row_number, directory, used_names)
            yield row_number, row
    except (pl.exceptions.PolarsError, pl.exceptions.PanicException) as error:
        reason = f"is truncated, or is a Git LFS pointer ({str(error).splitlines()[0]:.100}). Download it again."
        raise UnreadableFileError(file, None, reason) from None


def read_class_labels(file: Path) -> dict[str, list[str]]:
    """Returns the names of each `ClassLabel` column of `file`, however deeply it is nested."""
    try:
        if get_suffix(file.name) == ".parquet":
            features = json.loads(pl.read_parquet_metadata(file).get("huggingface", "{}"))
        else:
            info_file = file.with_name("dataset_info.json")
            features = read_json(info_file) if info_file.exists() else {}
    except (pl.exceptions.PolarsError, OSError):  # `iter_records` reports the error.
        return {}
    return dict(_iter_class_labels(features, ""))


def _rank_image_column(name: str) -> tuple[bool, bool]:
    """Returns a sort key that puts `image` first, and masks or depth maps last."""
    return name != "image", any(map(AUXILIARY_WORD.fullmatch, split_words(name)))


def _iter_class_labels(feature: Any, column: str) -> Iterator[tuple[str, list[str]]]:
    if isinstance(feature, list):
        for child in feature:
            yield from _iter_class_labels(child, column)
    elif isinstance(feature, dict) and feature.get("_type") == "ClassLabel":
        yield normalize_column_name(column), [str(name) for name in feature["names"]]
    elif isinstance(feature, dict):
        for key, child in feature.items():
            yield from _iter_class_labels(child, column if key == "feature" else key)


def _extract_image(image: dict[str, Any], file: Path, row_number: int, directory: Path, used_names: set[str]) -> str:
    """Writes the embedded `image` into `directory`, and returns its path."""
    if image.get("bytes") is None:
        if not image.get("path"):
            raise UnreadableFileError(file, None, f"row {row_number} has no image. Remove the row.")
        return image["path"]
    # Only the last component of the stored path is used, so that the image cannot leave `directory`.
    parts = split_path(image.get("path") or "")
    name = parts[-1] if parts else ""
    if not is_image(name) or not name.isprintable() or len(name.encode()) > MAX_FILE_NAME_BYTES:
        try:
            image_format = Image.open(io.BytesIO(image["bytes"])).format
        except (OSError, Image.DecompressionBombError):
            raise UnreadableFileError(file, None, f"row {row_number} has a corrupt image. Remove the row.") from None
        extension = str(image_format).lower().replace("jpeg", "jpg")
        name = f"{row_number - 1:06}.{extension}"
    while normalize_name(name) in used_names:
        name = f"{row_number - 1}-{name}"
    used_names.add(normalize_name(name))
    write_bytes(directory / name, image["bytes"])
    return str(directory / name)
