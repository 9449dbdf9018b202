"""Seeding, lineage, skipped sources and output tables for the operations that derive images from other images."""

from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass

import numpy as np
import polars as pl

from synthtrial.core.errors import UserError
from synthtrial.core.files import compute_digest
from synthtrial.core.pixels import load_rgb
from synthtrial.datasets.context import Context
from synthtrial.datasets.dataset import BOX_SCHEMA, Dataset, get_pixel_path
from synthtrial.datasets.findings import Finding
from synthtrial.datasets.imaging.contact_sheet import draw_contact_sheet
from synthtrial.datasets.imaging.labeled_image import Label, LabeledImage, Row
from synthtrial.datasets.imaging.output import CONTACT_SHEET_FILE, save_image
from synthtrial.datasets.units import assign_units

FILE_COLUMNS = ("path", "sha256", "width", "height", "converted_path", "converted_sha256")
OutputRows = tuple[Row, list[Row]]  # a row of `Dataset.images`, and its rows of `Dataset.boxes`


class UnusableImageError(Exception):
    """Raised to skip a source image. The message completes the sentence "Skipped because ..."."""


@dataclass(frozen=True)
class DerivedImage:
    """An image that an operation derived from a source image."""

    image: LabeledImage
    method: str
    parents: Sequence[str] = ()  # in addition to those of the source
    has_new_pixels: bool = True  # If False, only the labels are new, and the source's file is reused.


def create_rng(seed: int, row: Row, purpose: str) -> np.random.Generator:
    """Returns a random generator that depends only on `seed`, the SHA-256 in the image's `row`, and `purpose`.

    `purpose` is hashed, so a change of its text changes the generated images and their run keys.
    """
    return np.random.default_rng(int(compute_digest(seed, row["sha256"], purpose), 16))


def list_rows_with_boxes(dataset: Dataset) -> list[Row]:
    """Returns the rows of `dataset.images`. Each has its rows of `dataset.boxes` under the key `labels`."""
    boxes = dataset.boxes.rows_by_key("image_id", named=True)
    return [row | {"labels": boxes.get(row["image_id"], [])} for row in dataset.images.iter_rows(named=True)]


def derive_dataset(
    source: Dataset,
    generate_images: Callable[[Row, LabeledImage], Iterable[DerivedImage]],
    context: Context,
    keep_labels: bool = False,
) -> Dataset:
    """Saves the images that are derived from each source image, and returns them as a dataset, in order.

    Args:
        source: The dataset of source images.
        generate_images: Yields the derived images for a source's row and its decoded image.
        context: The context of the calling operation.
        keep_labels: Whether to copy the source's boxes unchanged and to save losslessly.
    """

    def generate_rows(row: Row) -> list[OutputRows]:
        derived_images = generate_images(row, _load_image(row))
        return [save_derived_image(row, derived, context, keep_labels) for derived in derived_images]

    return build_derived_dataset(source, generate_rows, context)


def build_derived_dataset(
    source: Dataset, generate_rows: Callable[[Row], list[OutputRows]], context: Context
) -> Dataset:
    """Returns the dataset of the rows that are generated for each source image, and draws its contact sheet.

    Args:
        source: The dataset of source images, whose metadata columns the output inherits.
        generate_rows: Returns the output rows for a source's row, in which `stem` is a unique file stem. It raises
            `UnusableImageError` to skip the source.
        context: The context of the calling operation.

    Raises:
        UserError: No image was generated.
    """
    source_rows = list_rows_with_boxes(source)
    _assign_file_stems(source_rows)

    def try_generate_rows(row: Row) -> list[OutputRows] | str:
        try:
            return generate_rows(row)
        except UnusableImageError as error:
            return str(error)

    outputs: list[OutputRows] = []
    source_indices: list[int] = []
    skip_reasons: list[tuple[str, str]] = []
    for index, result in enumerate(context.map_parallel(try_generate_rows, source_rows)):
        if isinstance(result, str):
            skip_reasons.append((source_rows[index]["path"], result))
        else:
            outputs += result
            source_indices += [index] * len(result)

    summary = _summarize_skipped([reason for _, reason in skip_reasons], len(source_rows))
    if not outputs:
        raise UserError(f"no image could be generated. {summary} Choose another source, or correct its labels.")
    findings = []
    if skip_reasons:
        findings.append(Finding("warning", "skipped_sources", None, None, summary, dataset=context.name))
    for path, reason in skip_reasons:
        message = f"Skipped because {reason}."
        findings.append(Finding("note", "skipped_source", path, None, message, dataset=context.name))

    images = pl.DataFrame([image_row for image_row, _ in outputs], infer_schema_length=None)
    inherited_columns = source.images.drop("source_id", "categories", *images.columns, strict=False)
    boxes = pl.DataFrame([box for _, box_rows in outputs for box in box_rows], schema=BOX_SCHEMA)
    dataset = Dataset.from_tables(
        assign_units(images.hstack(inherited_columns[source_indices])), boxes, tuple(findings)
    )
    draw_contact_sheet(dataset, context.directory / CONTACT_SHEET_FILE)
    return dataset


def save_derived_image(
    source_row: Row, derived: DerivedImage, context: Context, keep_labels: bool = False
) -> OutputRows:
    """Writes the file of `derived` if its pixels are new, and returns its table rows.

    Args:
        source_row: The row of the source image, with `stem` and `labels`.
        derived: The image to save.
        context: The context of the calling operation.
        keep_labels: Whether to copy the source's boxes unchanged and to save losslessly.
    """
    image = derived.image
    stem = f"{source_row['stem']}-{derived.method}"
    if derived.has_new_pixels:
        row = save_image(image.pixels, stem, context, lossless=keep_labels)
    else:
        row = {"image_id": f"{context.name}/{stem}"} | {column: source_row[column] for column in FILE_COLUMNS}
    row["parents"] = list(dict.fromkeys([*source_row["parents"], *derived.parents]))
    row["method"] = f"{source_row['method']}+{derived.method}" if source_row.get("method") else derived.method
    boxes = source_row["labels"] if keep_labels else [label.to_row(image.size) for label in image.labels]
    return row, [box | {"image_id": row["image_id"]} for box in boxes]


def _assign_file_stems(rows: list[Row]) -> None:
    """Sets `stem` in each of `rows` to a prefix of its SHA-256, with a counter for byte-identical copies."""
    copy_counts: Counter[str] = Counter()
    for row in sorted(rows, key=lambda row: row["image_id"]):
        sha256 = row["sha256"]
        copy_counts[sha256] += 1
        row["stem"] = sha256[:16]
        if copy_counts[sha256] > 1:
            row["stem"] += f"-{copy_counts[sha256]}"


def _summarize_skipped(reasons: list[str], source_count: int) -> str:
    summary = f"Skipped {len(reasons)} of {source_count} source images"
    if not reasons:
        return f"{summary}."
    details = "; ".join(f"{count} because {reason}" for reason, count in Counter(reasons).most_common())
    return f"{summary}: {details}."


def _load_image(row: Row) -> LabeledImage:
    try:
        pixels = load_rgb(get_pixel_path(row))
    except UserError:
        raise UnusableImageError("the file cannot be read") from None
    return LabeledImage(pixels, [Label.from_row(box, (pixels.shape[1], pixels.shape[0])) for box in row["labels"]])
