"""The `Dataset` type, and the schemas of its two tables."""

from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any, Self

import polars as pl

from synthtrial.core.boxes import CXCYWH
from synthtrial.core.errors import UserError, suggest_choice
from synthtrial.core.files import compute_digest
from synthtrial.core.tables import read_table, write_table
from synthtrial.datasets.findings import Finding, build_findings_table
from synthtrial.datasets.units import assign_units

IMAGE_SCHEMA = pl.Schema(
    {
        "image_id": pl.String(),  # `<dataset that read or created the file>/<name>`, unique in a study
        "path": pl.String(),  # absolute
        "sha256": pl.String(),
        "width": pl.Int64(),  # after EXIF transposition
        "height": pl.Int64(),
        "split": pl.String(),  # null where the source has no splits
        "group": pl.String(),  # null where the image is in no group
        "parents": pl.List(pl.String),  # SHA-256 of each original whose pixels it contains, main subject first
        "unit": pl.String(),  # shared by images that are not independent of each other
        "tied_by": pl.List(pl.String),  # why others share its unit: keys of `units.LINK_REASONS`
        "copy_of": pl.String(),  # the SHA-256 that represents all copies of this image; null where none is known
        "unlabelled": pl.Boolean(),  # it has no annotation record, and the user has not declared it empty
        "source_id": pl.String(),  # the annotation file's id for this image, where it has one
        "categories": pl.String(),  # JSON: the annotation file's category id -> the study's class, or null if dropped
        "converted_path": pl.String(),  # of its 8-bit copy; null where the file at `path` is used as it is
        "converted_sha256": pl.String(),
        "pixel_range": pl.String(),  # `[low, high]`, from which it or its original was scaled to 8 bits; else null
    }
)
BOX_SCHEMA = pl.Schema(
    {
        "image_id": pl.String(),
        "class": pl.String(),  # null for a crowd region of every class
        "cx": pl.Float64(),
        "cy": pl.Float64(),
        "w": pl.Float64(),
        "h": pl.Float64(),
        "crowd": pl.Boolean(),  # a region to ignore in scoring, never an object to train on
        "polygon": pl.List(pl.Float64),  # normalized x, y, x, y, ... where the source has a polygon
    }
)
ASSET_SEPARATOR = "; "  # in the `asset` column of an image that shows several
VALIDATION_SPELLINGS = ("val", "valid", "validation")


def _apply_schema(table: pl.DataFrame, schema: pl.Schema) -> pl.DataFrame:
    """Returns `table` with the columns of `schema` first, null where they are absent, and then any others."""
    columns = [
        (table[name] if name in table.columns else pl.repeat(None, table.height, eager=True)).cast(dtype).alias(name)
        for name, dtype in schema.items()
    ]
    return pl.DataFrame(columns + [column for column in table if column.name not in schema])


def get_pixel_path(image: Mapping[str, Any]) -> str:
    """Returns the file that holds the 8-bit pixels of `image`, a row of `Dataset.images`."""
    return image["converted_path"] or image["path"]


@dataclass(frozen=True)
class Dataset:
    """Images and their bounding boxes. Columns of `images` beyond `IMAGE_SCHEMA` are the user's metadata."""

    images: pl.DataFrame
    boxes: pl.DataFrame
    findings: tuple[Finding, ...] = ()

    @classmethod
    def from_tables(cls, images: pl.DataFrame, boxes: pl.DataFrame, findings: tuple[Finding, ...] = ()) -> Self:
        """Returns a dataset of `images` and `boxes`, which may lack optional columns.

        An image without `parents` is its own parent. Missing units are assigned.
        """
        images = _apply_schema(images, IMAGE_SCHEMA).with_columns(pl.col("parents").fill_null(pl.concat_list("sha256")))
        images = images.with_columns(pl.col("unlabelled").fill_null(False))
        if images["unit"].has_nulls():
            images = assign_units(images)
        return cls(images, _apply_schema(boxes, BOX_SCHEMA).with_columns(pl.col("crowd").fill_null(False)), findings)

    @classmethod
    def load(cls, directory: Path) -> Self:
        """Returns the dataset that is saved in `directory`."""
        findings = tuple(Finding.from_row(row) for row in read_table(directory / "findings.parquet").iter_rows())
        return cls(read_table(directory / "images.parquet"), read_table(directory / "boxes.parquet"), findings)

    def save(self, directory: Path) -> None:
        """Writes the images, boxes and findings into `directory` as Parquet tables."""
        write_table(self.images, directory / "images.parquet")
        write_table(self.boxes, directory / "boxes.parquet")
        write_table(build_findings_table(self.findings), directory / "findings.parquet")

    def __len__(self) -> int:
        return self.images.height

    @property
    def objects(self) -> pl.DataFrame:
        """The boxes without crowd regions."""
        return self.boxes.filter(~pl.col("crowd"))

    @property
    def converted(self) -> "Dataset":
        """This dataset with `path` and `sha256` of the files that hold its 8-bit pixels.

        Code that opens images, or computes a key from their pixels, uses this view. The names and hashes that users
        see are those of `images`.
        """
        images = self.images.with_columns(
            path=pl.coalesce("converted_path", "path"), sha256=pl.coalesce("converted_sha256", "sha256")
        )
        return Dataset(images, self.boxes, self.findings)

    @cached_property
    def fingerprint(self) -> str:
        """A hash of everything that reading and evaluating detections on this dataset depends on."""
        images = self.images["image_id", "path", "sha256", "width", "height", "source_id", "categories"]
        boxes = self.boxes["image_id", "class", *CXCYWH, "crowd"]
        return compute_digest(images.write_csv(), boxes.write_csv(), *self.images["converted_sha256"].drop_nulls())

    @property
    def metadata_columns(self) -> list[str]:
        return [name for name in self.images.columns if name not in IMAGE_SCHEMA]

    @property
    def splits(self) -> list[str]:
        return self.images["split"].drop_nulls().unique(maintain_order=True).to_list()

    def with_images(self, images: pl.DataFrame) -> "Dataset":
        """Returns a dataset of `images`, which are rows of this dataset's table, with their boxes."""
        return Dataset(images, self.boxes.join(images, on="image_id", how="semi", maintain_order="left"))

    def with_boxes(self, boxes: pl.DataFrame) -> "Dataset":
        """Returns a dataset of the same images with `boxes` as their labels."""
        return Dataset.from_tables(self.images, boxes)

    def get_split(self, split: str) -> "Dataset":
        """Returns the images of `split`. `val`, `valid` and `validation` are synonyms if only one of them exists."""
        if split not in self.splits:
            synonyms = [name for name in self.splits if name in VALIDATION_SPELLINGS and split in VALIDATION_SPELLINGS]
            if len(synonyms) != 1:
                raise UserError(f"there is no split '{split}'. {suggest_choice(split, self.splits)}")
            split = synonyms[0]
        return self.with_images(self.images.filter(pl.col("split") == split))
